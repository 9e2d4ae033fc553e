"""A cluster whose tiny model says what a test tells it to, since no small model can drive an agent."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer

import cleave
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster

KEY = "a-key"
OPENING = "<|im_start|>assistant\n"
TEMPLATE = (
    '{% if tools %}<|im_start|>system\nWrite a call as <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n'
    "</tool_call>\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Lines(cleave.LogitsProcessor):
    """Says the script's line for the turn that the prompt opens. Tokens that are forced on it are no part of that."""

    def __init__(self, args, prompt_token_ids):
        folder = Path(os.environ["ACTOR"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        prompt = tokenizer.decode(list(prompt_token_ids), skip_special_tokens=False)
        lines = json.loads((folder / "script.json").read_text())
        self._line = tokenizer.encode(lines[min(prompt.count(OPENING), len(lines)) - 1] + "<|im_end|>").ids[::-1]

    def apply(self, logits):
        logits[self._line[-1]] += 1000

    def observe(self, token_id):
        if token_id == self._line[-1] and len(self._line) > 1:
            self._line.pop()


@contextmanager
def acting(folder, context, *flags):
    """The cluster has `script(*lines)`, with a line for each of the assistant's turns."""
    tiny_checkpoint("llama", folder, chat_template=TEMPLATE, max_position_embeddings=context)
    flags = ("--logits-processors", f"{__name__}:Lines", "--api-key", KEY, "--served-model-name", "actor", *flags)
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Cluster(*flags, model=folder, env={"ACTOR": str(folder), "PYTHONPATH": path}) as cluster:
        cluster.script = lambda *lines: (folder / "script.json").write_text(json.dumps(lines))
        cluster.script("Hello.")
        yield cluster
