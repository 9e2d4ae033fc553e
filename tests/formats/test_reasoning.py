"""Each format's reasoning: its markers, its budget, and where a prompt leaves it."""

import json
from typing import get_args

import numpy as np
import pytest

from cleave.engine.sampling.host import choose
from cleave.formats.choice import CALL_FORMATS, REASONING_FORMATS, call_format, reasoning_format
from cleave.settings import Settings
from cleave.v1.inference_pb2 import STOP
from cleave.v1.job_pb2 import JobReasoning
from tests.engine.sampling.scripted import Rig
from tests.formats.conversations import ASK, WEATHER, said
from tests.formats.serving import VOCABULARIES, as_chat
from tests.formats.templates import OWN, template
from tests.preprocessor.test_grammar import takes

# What the model writes before its reasoning, after it, and then before its answer.
SPEECH = {
    "hermes": ("<think>", "</think>", ""),
    "r1": ("", "</think>", "\n"),
    "glm": ("\n<think>", "</think>", "\n"),
    "ernie": ("", "</think>", "\n<response>\n"),
    "granite": ("<think>", "</think>", "<response>"),
    template(head="{# Here is my thought process: #}"): ("Here is my thought process:", "Here is my response:", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "gemma": ("<|channel>thought\n", "<channel|>", ""),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
IN_JSON = {"format": {"json_schema": json.dumps(CITY)}}


def generate(model, job, script):
    """The tokens that the sampler gives for a model that wants the script's, then "z", and then to end."""
    rig = Rig(model.tokenizer, choose)
    fields = {field.name: value for field, value in job.ListFields() if field.name not in ("token_ids", "sampling")}
    del fields["end_token_ids"]

    def logits(ids):
        row = np.zeros(model.tokenizer.vocab_size, np.float32)
        row[rig.token("z")] = 1
        row[script[len(ids)] if len(ids) < len(script) else model.replier.end] = 9
        return row

    return rig.ids(logits, max_tokens=200, **fields)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("output", [{}, IN_JSON], ids=["free", "json"])
@pytest.mark.parametrize("name", SPEECH, ids=lambda name: name[:18])
def test_a_budget_is_exact(serve, name, vocabulary, output):
    model, (opening, closing, frame) = serve(name, vocabulary), SPEECH[name]
    encode, answer = model.replier.encode, '{"city": "<think>"}' if vocabulary != "special" else '{"city": "Oslo"}'
    job = model.job(as_chat([ASK]), reasoning={"thinking_budget": 3}, **output)
    expected = encode(opening, b"abc", closing, frame + answer)
    rambling = encode(opening, b"abc", b"d" * len(encode(closing)), frame + answer)

    token_ids = generate(model, job, rambling)

    reply = model.reply(job, token_ids)
    assert (reply.reasoning, reply.reasoning_tokens) == ("abc", 3)
    assert token_ids[: len(encode(opening, b"abc", closing))] == expected[: len(encode(opening, b"abc", closing))]
    if not output:
        assert (reply.text, reply.finish) == (answer, STOP)
    assert not output or takes(model, job, frame + answer)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", SPEECH, ids=lambda name: name[:18])
def test_a_spent_budget_is_followed_by_an_answer(serve, name, vocabulary):
    model, (opening, closing, _) = serve(name, vocabulary), SPEECH[name]
    job = model.job(as_chat([ASK]), reasoning={"thinking_budget": 1})
    again = model.replier.encode(opening, b"a", closing, opening or "<think>")
    text = model.tokenizer.decode(generate(model, job, again)).partition(closing)[2]
    assert "z" in text
    assert (opening.strip() or "<think>") not in text


@pytest.mark.parametrize("name", ["hermes", "r1", "glm", "granite"])
def test_with_thinking_off_markers_are_text(serve, name):
    model, text = serve(name, "added"), "<think>a</think><response>b</response>"
    assert model.read(model.job(as_chat([ASK]), reasoning={"enable_thinking": False}), text) == (text, "", [])


def test_thinking_is_off_where_the_template_only_leaves_out_its_marker(serve):
    model = serve(template(opening="{{ '' if enable_thinking is false else '<think>' }}"))
    assert model.job(as_chat([ASK]), reasoning={"enable_thinking": False}).reasoning.state == JobReasoning.CLOSED


def continued(text, *tools, **fields):
    return as_chat([ASK, said("assistant", text)], tools, continue_final_message=True, **fields)


@pytest.mark.parametrize("name", ["hermes", "kimi", "harmony"])
@pytest.mark.parametrize(
    ("begun", "rest"),
    [
        ('{"city": "Par', 'is"}'),
        ('\n{\n  "ci', 'ty": "Paris"}'),
        ('```json\n{"city": "Par', 'is"}'),
        ('{\r\n\r\n  "city":   "\\u00c9vry \\ud83d\\ude00 \\/ \\\\u0041', '"}'),
        ("As JSON:", '{"city": "Paris"}'),
        ("", '{"city": "Paris"}'),
    ],
)
def test_a_grammar_carries_on_from_a_continued_message(serve, name, begun, rest):
    model = serve(name)
    job = model.job(continued(begun), **IN_JSON)
    assert [takes(model, job, text) for text in (rest, rest[1:-1])] == [True, False]
    assert model.read(job, rest) == (rest, "", [])


PAIR = {"properties": {"a": {"const": 1}, "bee": {"const": 2}}, "required": ["a", "bee"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "begun", "rest"),
    [
        ({"type": "array", "items": {"type": "integer"}}, "Here: [1, 2", ", 3]"),
        (PAIR, '{"bee": 2, ', '"a": 1}'),
        (PAIR, 'Here: {"be', 'e": 2, "a": 1}'),
        ({"type": "array", "items": PAIR}, '[{"bee": 2, "a": 1}, {"bee', '": 2, "a": 1}]'),
    ],
)
def test_a_continued_message_may_begin_any_value_of_the_schema(serve, schema, begun, rest):
    model = serve("hermes")
    job = model.job(continued(begun), format={"json_schema": json.dumps(schema)})
    assert [takes(model, job, text) for text in (rest, rest[-1] * 2)] == [True, False]


@pytest.mark.parametrize("wrapper", [{"name": "x", "schema": CITY}, {"json_schema": {"strict": True, "schema": CITY}}])
def test_a_schema_that_is_still_in_its_wrapper_is_enforced(serve, wrapper):
    model = serve("kimi")
    job = model.job(as_chat([ASK]), format={"json_schema": json.dumps(wrapper)})
    assert [takes(model, job, text) for text in ('{"city": "a"}', "{}")] == [True, False]


def test_the_sampler_holds_a_reply_to_the_rest_of_the_grammar(serve):
    model = serve("hermes")
    job = model.job(continued("ab"), format={"regex": "ab?c[xz]"})
    assert model.reply(job, generate(model, job, model.replier.encode(b"ab"))).text == "cz"


@pytest.mark.parametrize("begun", ['{"city": 3', 'Here: {"city": 3'])
def test_a_message_that_has_left_its_format_is_refused(serve, begun):
    assert serve("hermes").refusal(continued(begun), **IN_JSON).param == "continue_final_message"


@pytest.mark.parametrize("choice", [{}, {"tool_choice": {"mode": "REQUIRED"}}])
@pytest.mark.parametrize("at", [11, 30, 60])
def test_a_call_that_the_prompt_began_comes_back_whole(serve, choice, at):
    model, call = (
        serve("hermes", "added"),
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    )
    job = model.job(continued(call[:at], WEATHER, **choice))
    assert model.read(job, call[at:]) == ("", "", [("get_weather", {"city": "Oslo"})])
    assert not choice or takes(model, job, call[at:])


def test_what_the_prompt_began_is_not_repeated_when_it_makes_no_call(serve):
    model = serve("hermes", "spelled")
    assert model.read(model.job(continued("A <tool", WEATHER)), "box>") == ("box>", "", [])


@pytest.mark.parametrize(
    ("name", "reasoning", "calls"),
    [
        ("hermes", "think", "hermes"),
        ("ernie", "ernie-x1", "hermes"),
        ("llama", None, "llama3"),
        ("granite", "granite", "granite"),
        ("qwen", "think", "qwen-xml"),
        ("glm", "glm", "glm"),
        ("deepseek", None, "deepseek-v3.1"),
        ("r1", "think", "deepseek-v3"),
        ("kimi", None, "kimi"),
        ("mistral", "mistral", "mistral"),
        ("nemo", None, "mistral-list"),
        ("gemma", "gemma4", "gemma4"),
        ("harmony", "harmony", "harmony"),
        ("unknown form", None, None),
    ],
)
def test_formats_are_chosen_from_the_template(name, reasoning, calls):
    chosen = reasoning_format("auto", OWN[name]), call_format("auto", OWN[name])
    assert [each and each.name for each in chosen] == [reasoning, calls]
    assert (reasoning_format("none", OWN[name]), call_format("none", OWN[name])) == (None, None)


def test_without_a_template_the_vocabulary_tells_whether_a_model_reasons(serve):
    chosen = [reasoning_format("auto", "", serve("hermes", each).tokenizer) for each in ("added", "spelled")]
    assert [each and each.name for each in chosen] == ["think", None]


@pytest.mark.parametrize(
    ("flag", "forms"), [("reasoning_parser", REASONING_FORMATS), ("tool_call_parser", CALL_FORMATS)]
)
def test_each_name_that_a_flag_takes_is_a_format(flag, forms):
    names = {alias for form in forms for alias in form.aliases}
    assert names == set(get_args(Settings.model_fields[flag].annotation)) - {"auto", "none"}
    assert {getattr(Settings(**{flag: name.replace("-", "_")}), flag) for name in names} == names
