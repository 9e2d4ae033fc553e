"""A call as its template writes it is read back, and is what its grammar takes."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from cleave.formats.base import PastCall
from cleave.formats.choice import CALLS
from cleave.v1.inference_pb2 import LENGTH, TOOL_CALLS
from tests.formats import conversations as talk
from tests.formats.conversations import ASK, CLOCK, WEATHER
from tests.formats.serving import VOCABULARIES, as_chat
from tests.formats.templates import OWN, TEMPLATES
from tests.preprocessor.test_grammar import takes

ARGUMENTS = {
    "city": 'Zürich "old town", <b>好</b>\n  {[\\',
    "days": -3,
    "exact": True,
    "filter": {"tags": ["a,b", "1"]},
    "limit": None,
    "zip": "80331",
}
OFF = {"reasoning": {"enable_thinking": False}}
REQUIRED = {"tool_choice": {"mode": "REQUIRED"}}
TURN_END = re.compile(r"<\|(?:im_end|eot_id|end_of_text|observation|tool_response>|start\|>)|<｜end▁of")
# One template for each format of calls.
FORMS = [name for name in OWN if " " not in name and name != "ernie"]


def written(model, *arguments):
    """What the prompt has for a turn of these calls, from its first marker to the end of the last call."""
    form = CALLS[model.job(as_chat([ASK], [WEATHER])).tool_use.parser]
    turn = model.text(as_chat([ASK, talk.calls(*arguments), talk.result("RAIN")], [WEATHER])).rpartition("QUESTION")[2]
    starts = "|".join(map(re.escape, [*form.openers, '{"name"', " to="]))
    return TURN_END.split(re.search(rf"(?s)(?:{starts}).*", turn)[0])[0]


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_back_and_its_grammars_take_it(serve, name, vocabulary):
    model = serve(name, vocabulary)
    call = written(model, ARGUMENTS)
    wrong = [written(model, each) for each in (ARGUMENTS | {"days": "soon"}, {"days": 1})]
    for strict, choice in ((False, {}), (False, REQUIRED), (True, {})):
        job = model.job(as_chat([ASK], [WEATHER | {"strict": strict}, CLOCK], **choice), **OFF)
        assert model.read(job, call) == ("", "", [("get_weather", ARGUMENTS)])
        if job.grammar:
            assert [takes(model, job, text) for text in (call, *wrong)] == [True, False, False], (strict, call)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_the_same_wherever_it_is_cut_and_one_cut_short_is_a_beginning_of_it(serve, name):
    model = serve(name, "spelled")
    job = model.job(as_chat([ASK], [WEATHER]), **OFF)
    token_ids = model.replier.encode(written(model, {"city": "a<b", "days": 10}))
    whole = model.reply(job, [*token_ids, model.replier.end])
    assert (len(whole.calls), whole.finish) == (1, TOOL_CALLS)
    for cut in range(1, len(token_ids)):
        assert model.reply(job, [*token_ids, model.replier.end], cuts=[cut]) == whole
        short = model.reply(job, token_ids[:cut])
        assert (short.finish, bool(short.calls and short.text)) == (LENGTH, False), cut
        assert all(whole.calls[0][1].startswith(arguments.split("<")[0]) for _, arguments in short.calls), cut


@pytest.mark.parametrize("name", FORMS)
def test_several_calls_follow_text_and_their_ids_go_back_into_the_template(serve, name):
    model = serve(name)
    job = model.job(as_chat([ASK, *talk.LOOP], [WEATHER, CLOCK]), **OFF)
    form, made = CALLS[job.tool_use.parser], [("clock", {}), ("get_weather", ARGUMENTS)]
    before = "Let me look." * form.follows_text
    text = before + form.write([PastCall(*call) for call in made])
    assert model.read(job, text) == (before, "", made)

    ids = model.reply(job, model.replier.encode(text)).call_ids
    shape = {"mistral": "[a-zA-Z0-9]{9}", "nemo": "[a-zA-Z0-9]{9}", "kimi": r"functions\.(clock:1|get_weather:2)"}
    assert len({each for each in ids if re.fullmatch(shape.get(name, "call_[0-9a-f]{24}"), each)}) == 2


@pytest.mark.parametrize(
    ("name", "text", "answer", "arguments"),
    [
        ("granite", '<tool_call>[{"arguments": {"days": 1}, "name": "get_weather"}]', "", {"days": 1}),
        ("granite", ' [{"name": "get_weather", "arguments": {}}]', "", {}),
        ("granite", '[{"name": "Ada"}]', None, None),
        ("llama", '<|python_tag|>{"type": "function", "name": "get_weather", "parameters": {}}', "", {}),
        ("llama", '{"name": "Ada", "parameters": {}}', None, None),
        ("llama", 'Write {"name": "get_weather", "parameters": {}}', None, None),
        ("qwen", "<function=get_weather>\n<parameter=exact>\nFalse\n</parameter>\n</function>", "", {"exact": False}),
        (
            "qwen",
            "<tool_call>\n<function=get_weather>\n<parameter=zip>\n1\n</function>\n</tool_call>",
            "",
            {"zip": "1"},
        ),
        (
            "qwen",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\n\n a</parameter>b\n\n</parameter>\n"
            "<parameter=filter>\n{'tags': []}\n</parameter>\n<parameter=days>\nsoon\n</parameter>\n</function>",
            "",
            {"city": "\n a</parameter>b\n", "filter": {"tags": []}, "days": "soon"},
        ),
        ("qwen", "<tool_call>\n<function=other>\n</function>\n</tool_call>", None, None),
        ("glm", "\nSo.\n<tool_call>get_weather\n</tool_call>", "So.", {}),
        ("mistral", '[TOOL_CALLS]get_weather[ARGS]{"days": 1}', "", {"days": 1}),
        ("gemma", "<|tool_call>call:get_weather{zip:123}<tool_call|><|tool_response>made up", "", {"zip": "123"}),
        ("gemma", "<|tool_call>call:get_weather{city:a:1}<tool_call|>", "", {"city": "a:1"}),
        (
            "gemma",
            '<|tool_call>call:get_weather{filter:{a:b:c:[],http://x:1,xml:lang:<|"|>en<|"|>}}<tool_call|>',
            "",
            {"filter": {"a:b:c": [], "http://x": 1, "xml:lang": "en"}},
        ),
        ("hermes", '<tool_call>{"name": "get_weather",\n"arguments": {\n"city": "a\n\tb"}}', "", {"city": "a\n\tb"}),
        ("ernie", "<response>A <response>b</response> c</response>", "A <response>b</response> c", None),
        (
            "harmony",
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"days": 1}',
            "Looking.",
            {"days": 1},
        ),
        ("harmony", "<|channel|>analysis to=functions.get_weather<|message|>{}<|call|>", "", {}),
        ("harmony", "<|channel|>final<|message|>Sunny.<|return|>", "Sunny.", None),
    ],
)
def test_replies_as_models_write_them(serve, name, text, answer, arguments):
    for vocabulary in VOCABULARIES:
        model = serve(name, vocabulary)
        made = [] if arguments is None else [("get_weather", arguments)]
        assert model.read(model.job(as_chat([ASK], [WEATHER]), **OFF), text) == (
            text if answer is None else answer,
            "",
            made,
        )


@pytest.mark.parametrize("name", ["qwen", "glm"])
@pytest.mark.parametrize("kind", ["STRING", "str"])
def test_a_type_may_have_another_languages_name(serve, name, kind):
    model, tool = serve(name), WEATHER | {"parameters": {"properties": {"zip": {"type": kind}}}}
    job = model.job(as_chat([ASK], [tool]), **OFF)
    assert model.read(job, written(model, {"zip": "12"}))[2] == [("get_weather", {"zip": "12"})]


@pytest.mark.parametrize("empty", [None, []])
def test_a_tool_whose_empty_properties_are_no_object_takes_no_arguments(serve, empty):
    model, tool = serve("hermes"), WEATHER | {"parameters": {"type": "object", "properties": empty, "required": empty}}
    job = model.job(as_chat([ASK], [tool], **REQUIRED), **OFF)
    assert [takes(model, job, written(model, each)) for each in ({}, {"a": 1})] == [True, False]


PET = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dog"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 30},
        "code": {"type": "string", "pattern": r"^[a-c]{2}\d$"},
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "born": {"type": "string", "format": "date"},
        "weight": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "toys": {"type": "array", "items": {"$ref": "#/$defs/toy"}, "maxItems": 2},
        "notes": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["kind", "code", "name", "toys"],
    "additionalProperties": False,
    "$defs": {"toy": {"type": "object", "properties": {"soft": {"type": "boolean"}}, "additionalProperties": False}},
}


def walk(model, job, chance):
    """The tokens of a random reply that the grammar allows, or None if it grows too long."""
    tokenizer, token_ids = model.tokenizer, []
    matcher = LLMatcher(tokenizer.grammar_tokenizer(), job.grammar, log_level=0)
    weights = [
        30 if data[:1] in b'"}]<\n' else 0.01 if max(data, default=0) > 126 else 1 for data in tokenizer.token_bytes
    ]
    while len(token_ids) < 400:
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        assert not matcher.is_error(), tokenizer.decode(token_ids)
        if matcher.is_accepting():
            return token_ids
        allowed = [token for token in range(tokenizer.vocab_size) if mask >> token & 1]
        token_ids += chance.choices(allowed, [weights[token] for token in allowed])
        matcher.consume_token(token_ids[-1])
    return None


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", FORMS)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(serve, name, vocabulary):
    model, chance = serve(name, vocabulary), random.Random(0)
    job = model.job(as_chat([ASK], [{"name": "pet", "parameters": PET, "strict": True}], **REQUIRED), **OFF)
    walks = list(filter(None, (walk(model, job, chance) for _ in range(8))))
    assert len(walks) > 2
    for token_ids in walks:
        reply = model.reply(job, [*token_ids, model.replier.end])
        assert (reply.text, reply.finish) == ("", TOOL_CALLS), model.tokenizer.decode(token_ids)
        for _, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), PET, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"city": {"$ref": "#/$defs/nowhere"}}, "required": ["city"]},
        {"properties": {"city": {"type": "string", "pattern": "^(?!-)[a-z-]+$", "format": "place"}}},
        {"properties": {"city": {"type": "string", "pattern": r"\bo.*?o\b|\p{L}{2}$"}}},
        {"properties": {"city": {"$ref": "#/properties/city"}}, "patternProperties": {"^x": {}}, "minProperties": 1},
        {"properties": 3, "required": "city", "type": "array"},
    ],
)
def test_a_tool_that_is_not_strict_never_fails_a_request(serve, name, schema):
    model = serve(name)
    job = model.job(as_chat([ASK], [{"name": "get_weather", "parameters": schema}], **REQUIRED), **OFF)
    assert takes(model, job, written(model, {"city": "oslo"}))


@pytest.mark.parametrize("name", FORMS)
def test_with_tools_a_reply_may_still_be_prose_or_in_its_format(serve, name):
    model, strict = serve(name), as_chat([ASK], [WEATHER | {"strict": True}])
    frame = "<|channel|>final<|message|>" * (name == "harmony")
    assert takes(model, model.job(strict, **OFF), frame + "Use {braces}, [lists] and <tags>.")
    job = model.job(strict, format={"json_object": True}, **OFF)
    for answer in ('{"name": "Ada", "age": 3}', '{"a":1}'):
        assert takes(model, job, frame + answer)
        assert model.read(job, frame + answer) == (answer, "", [])
    assert (takes(model, job, written(model, talk.OSLO)), takes(model, job, frame + "Hello")) == (True, False)


@pytest.mark.parametrize("mode", ["AUTO", "REQUIRED"])
def test_only_the_allowed_tools_can_be_called_though_all_are_shown(serve, mode):
    model = serve("hermes")
    prompt = as_chat([ASK], [WEATHER, CLOCK], tool_choice={"mode": mode, "allowed": ["clock"]})
    job, other = model.job(prompt), written(model, talk.OSLO)
    assert job.token_ids == model.ids(as_chat([ASK], [WEATHER, CLOCK]))
    assert takes(model, job, '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')
    assert (takes(model, job, other), takes(model, job, "Hello")) == (False, mode == "AUTO")
    assert model.refusal(as_chat([ASK], [CLOCK], tool_choice={"mode": mode, "allowed": ["x"]})).param == "tool_choice"
