"""Writes the token ids that transformers gives for chats and texts, with the publishers' own templates.

From the repository's root, in an environment with transformers:

    python -m tests.reference.make_chats
"""

import json
from datetime import datetime
from pathlib import Path

SMOL2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

WEATHER = {
    "name": "get_weather",
    "description": "The weather in <a city> & its région",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TEXT = "  Héllo,\tWORLD 12345!\n\n你好 😀 if a<b: x[0] </think> " + "long " * 140
# Uses each thing that transformers adds to Jinja.
FEATURES = """{{ bos_token }}{{ strftime_now("%Y") }}
{% for message in messages %}
  {% if message.content == "Skipped" %}{% continue %}{% endif %}
  {% if message.content == "Dropped" %}{% break %}{% endif %}
  {% generation %}
    {{- message.content | trim }}
  {% endgeneration %}
  {% for call in message.tool_calls %}{{ call.function | tojson(indent=1) }}{% endfor %}
{% endfor %}
<tool_call>{{ tools | tojson }}{{ tools | tojson(ensure_ascii=true, sort_keys=true) }}{{ documents is none }}{{ mood }}
"""


class Today(datetime):
    """Templates write the date."""

    @classmethod
    def now(cls):
        return cls(2025, 7, 1)


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


_CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
_TOOLS = [{"type": "function", "function": WEATHER}]
_SYSTEM = [{"role": "system", "content": "Be <b>brief</b>."}]
_PLAIN = {
    "one turn": {"messages": said("What is 2 + 2?")},
    "several turns": {"messages": _SYSTEM + said("Is 1 < 2?\n", " Yes 😀", "  And <think> in <code>中文</code>?")},
    "continued": {"messages": _SYSTEM + said("Count.", "One, two, "), "continue_final_message": True},
    "no reply opened": {"messages": _SYSTEM + said("Hi"), "add_generation_prompt": False},
}
CASES = {
    **{(model, name): case for model in (SMOL2, SMOL3, GRANITE) for name, case in _PLAIN.items()},
    (SMOL3, "no thinking"): {"messages": said("Hi", "Hello", "Bye"), "enable_thinking": False},
    (SMOL3, "tools"): {"messages": _SYSTEM + said("Rain?"), "tools": _TOOLS},
    (GRANITE, "tools"): {"messages": said("Rain?"), "tools": _TOOLS},
    (GRANITE, "documents"): {"messages": _SYSTEM + said("Who?"), "documents": [{"text": "Ada <3 maths."}]},
    (SMOL2, "jinja features"): {
        "messages": [
            *_SYSTEM,
            *said("Hi", "Skipped", " Rain? "),
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "dry", "tool_call_id": "c1"},
            *said("Dropped"),
        ],
        "tools": _TOOLS,
        "mood": "calm",
        "chat_template": FEATURES,
    },
}


def main():
    from transformers import AutoTokenizer
    from transformers.utils import chat_template_utils

    chat_template_utils.datetime = Today
    tokenizers = {model: AutoTokenizer.from_pretrained(model) for model in (SMOL2, SMOL3, GRANITE, MINILM)}
    expected = {f"{model}: text": tokenizer(TEXT)["input_ids"] for model, tokenizer in tokenizers.items()}
    for (model, name), case in CASES.items():
        options = {"add_generation_prompt": "continue_final_message" not in case, **case}
        expected[f"{model}: {name}"] = tokenizers[model].apply_chat_template(
            options.pop("messages"), return_dict=False, **options
        )
    lines = (f"{json.dumps(name)}:{json.dumps(ids, separators=(',', ':'))}" for name, ids in expected.items())
    Path(__file__).with_name("chats.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
