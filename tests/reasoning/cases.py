"""The table of budgets in docs/reasoning.md, counted in token ids. Any model and any API can be put through it."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from cleave import LogitsProcessor

# ChatML that opens the reasoning itself, unless it is told that `opens` is false.
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif opens is not false %}<think>\n{% endif %}{% endif %}"
)


@dataclass(frozen=True)
class Case:
    free: int  # the thinking tokens that the model chooses
    thinking_budget: int | None = None
    reasoning_max_tokens: int | None = None
    sentence: bool = False  # of 6 tokens
    prefilled: bool = False  # 50 tokens of reasoning stand in the prompt


CASES = (
    Case(10, thinking_budget=10),
    Case(10, reasoning_max_tokens=10),
    Case(4, thinking_budget=10, sentence=True),
    Case(4, thinking_budget=10, reasoning_max_tokens=10, sentence=True),
    Case(4, thinking_budget=20, reasoning_max_tokens=10, sentence=True),
    Case(0, thinking_budget=3, sentence=True),
    Case(0, thinking_budget=0),
    Case(10, thinking_budget=10, prefilled=True),
)


class Say(LogitsProcessor):
    """Begins the reply with the ids in args["say"], so that a model which was never taught to can open reasoning."""

    def __init__(self, args, prompt_token_ids):
        self.script = list(args.get("say", ()))

    def apply(self, logits):
        if self.script:
            logits[self.script[0]] += 1000

    def observe(self, token_id):
        del self.script[:1]


class Vocabulary:
    """The tokenizers library's own view of a checkpoint."""

    def __init__(self, folder):
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def text_of_length(vocabulary, tokens, source):
    text = vocabulary.decode(vocabulary.encode(source * tokens)[:tokens])
    assert len(vocabulary.encode(text)) == tokens
    return text


def check_cases(ask, vocabulary, body, opening=()):
    """Runs every case on `body`, a chat request whose model thinks for 10 tokens or more, and returns the replies.

    `ask` takes a list of bodies and gives their Replies. `opening` is what the model writes to open its own reasoning.
    """
    sentence = text_of_length(vocabulary, 6, "Time is up, so I answer now. ")
    closing = vocabulary.encode("</think>")
    body = body | {"temperature": 0, "max_tokens": len(opening) + 10 + len(closing) + 2}
    arguments = body.get("logits_processors_args", {})
    begun = {"role": "assistant", "content": "<think>\n" + text_of_length(vocabulary, 50, "Let me think about it. ")}
    asked = body["messages"][:-1] if body.get("continue_final_message") else body["messages"]
    prefilled = body | {"messages": [*asked, begun], "continue_final_message": True, "logits_processors_args": {}}

    def request(case):
        limits = {"thinking_budget": case.thinking_budget, "think_stop_sentence": sentence if case.sentence else None}
        return (prefilled if case.prefilled else body) | {
            "reasoning_max_tokens": case.reasoning_max_tokens,
            "logits_processors_args": ({} if case.prefilled else arguments) | limits,
        }

    unlimited, unlimited_prefilled, *replies = ask([body, prefilled, *map(request, CASES)])

    assert unlimited.ids[: len(opening)] == list(opening)
    for case, reply in zip(CASES, replies, strict=True):
        opened, free_run = (0, unlimited_prefilled) if case.prefilled else (len(opening), unlimited)
        assert free_run.reasoning_tokens > 10, "the model must want to think past the budget"
        forced = vocabulary.encode(sentence) if case.sentence else []
        expected = free_run.ids[: opened + case.free] + forced + closing
        assert reply.ids[: len(expected)] == expected, case
        assert len(reply.ids) > len(expected), case
        assert reply.reasoning_tokens == case.free + len(forced), case
        assert reply.reasoning.endswith(sentence) == case.sentence, case
        assert free_run.reasoning.startswith(reply.reasoning.removesuffix(sentence)), case
        assert "think>" not in reply.reasoning + reply.content, case
    return replies
