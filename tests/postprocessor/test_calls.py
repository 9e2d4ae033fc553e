"""Tool calls are found, streamed, and never lost."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleave.v1.inference_pb2 import LENGTH, STOP, TOOL_CALLS
from tests.postprocessor.replies import MARKERS

TOOLS = {"parser": "hermes", "names": ["f", "天气"], "parallel": True}
ERNIE = {"reasoning": {"parser": "ernie-x1", "state": "OPEN"}, "tool_use": TOOLS}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
CALLED = ["f", '{"a": 1}']

STRINGS = st.lists(st.sampled_from([*MARKERS, '"', "\\", "{", "}", "]", "\n", "好", "name"]), max_size=4).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(STRINGS, inner, max_size=3),
    max_leaves=6,
)


@given(
    calls=st.lists(
        st.tuples(st.sampled_from(TOOLS["names"]), st.dictionaries(STRINGS, VALUES, max_size=3)), max_size=3
    ),
    style=st.fixed_dictionaries(
        {"sort_keys": st.booleans(), "ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 2])}
    ),
    thinks=st.booleans(),
)
def test_whatever_json_dumps_writes_is_read_back(model, calls, style, thinks):
    # Sorted keys put the arguments before the name.
    written = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': a}, **style)}\n</tool_call>" for n, a in calls]
    reasoning = {"parser": "think", "state": "CLOSED"} if thinks else None
    reply = model.reply("\n".join(["Wait.", *written]).encode(), tool_use=TOOLS, reasoning=reasoning)
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == calls
    assert (reply.text, reply.reasoning, reply.reasoning_tokens) == ("Wait.", "", 0)
    assert reply.finish == (TOOL_CALLS if calls else STOP)


@pytest.mark.parametrize(
    ("written", "calls", "text"),
    [
        (f"{CALL}\n{CALL}\n", [CALLED, CALLED], ""),
        (f"Before.\n\n{CALL}", [CALLED], "Before."),
        (f"Before.\n{CALL}\nAfter.", [CALLED], "Before.\n\nAfter."),
        (CALL.removesuffix("</tool_call>"), [CALLED], ""),
        (CALL.replace("}}", "}"), [CALLED], ""),
        (CALL.replace("arguments", "parameters"), [CALLED], ""),
        (CALL.replace('{"name"', '{"type": "function", "id": 7, "name"'), [CALLED], ""),
        (CALL.replace('{"a": 1}', '"{\\"a\\": 1}"'), [CALLED], ""),
        ('<tool_call>{"name":"f"}</tool_call>', [["f", "{}"]], ""),
        ('<tool_call>{"name":"f","arguments":null}</tool_call>', [["f", "{}"]], ""),
        (f"<tool_call>{CALL}", [CALLED], "<tool_call>"),
        (f'<tool_call>{{"name": "f", "arguments": {{"a": [1</tool_call>{CALL}', [["f", '{"a": [1'], CALLED], ""),
    ],
)
def test_calls_as_models_write_them(model, written, calls, text):
    for spelling in (written, written.encode()):
        reply = model.reply(spelling, tool_use=TOOLS)
        assert (reply.calls, reply.text, reply.finish) == (calls, text, TOOL_CALLS)


@pytest.mark.parametrize(
    "written",
    [
        "Write <tool_call> and then </tool_call>.",
        "Half a <tool_c",
        CALL.replace('"f"', '"unknown"'),
        CALL.replace('"f"', '["f"]'),
        CALL.replace('"f"', '"\\ud800"'),
        CALL.replace('"', "'"),
        CALL.replace('{"a": 1}', "[1]"),
        '<tool_call>{"arguments": {"a": }, "name": "f"}</tool_call>',
        '<tool_call>{"name": "f", "a": 1}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>\n{"name": "f',
        "<tool_call>{}</tool_call>",
        '<tool_call>{"arguments": ' + "[" * 2000 + "]" * 2000 + "}",
    ],
    ids=lambda written: written[:60],
)
def test_a_malformed_call_comes_back_as_the_text_it_is(model, written):
    reply = model.reply(written, tool_use=TOOLS)
    assert (reply.calls, reply.text, reply.finish) == ([], written, STOP)


def test_arguments_stream_as_they_are_written(model):
    deltas = model.deltas(model.encode(CALL.encode()), tool_use=TOOLS)
    assert [call.arguments for delta in deltas for call in delta.tool_calls] == list('{"a": 1}')


def test_max_tokens_inside_a_call_is_length(model):
    reply = model.reply(CALL[: CALL.index("1")], ended=False, tool_use=TOOLS)
    assert (reply.calls, reply.finish) == ([["f", '{"a": ']], LENGTH)


def test_without_parallel_calls_the_reply_ends_where_a_second_begins(model):
    reply = model.reply(CALL, "\n", CALL, tool_use={**TOOLS, "parallel": False})
    assert (reply.calls, reply.text, reply.finish) == ([CALLED], "", TOOL_CALLS)
    assert reply.token_ids == model.encode(CALL, "\n", CALL)[: len(reply.token_ids)]
    assert model.tokenizer.decode(reply.token_ids).count('"a"') == 1


def test_stops_do_not_cut_a_call(model):
    reply = model.reply(f"{CALL}\n{CALL}\n", tool_use=TOOLS, sampling={"stop": ["\n", "1"]})
    assert (reply.calls, reply.stop_string) == ([CALLED, CALLED], "")


def test_ids_differ_by_request_prompt_choice_and_call_and_by_nothing_else(model):
    def ids(**job):
        return model.reply(CALL, CALL, tool_use=TOOLS, **job).call_ids

    assert len({*ids(), *ids(request_id="other"), *ids(prompt_index=1), *ids(choice=1)}) == 8
    assert ids() == ids(cuts=[])


def test_a_call_inside_reasoning_is_reasoning(byte_level):
    reply = byte_level.reply(f"{CALL}</think>No.", tool_use=TOOLS, reasoning={"parser": "think", "state": "OPEN"})
    assert (reply.reasoning, reply.text, reply.calls) == (CALL, "No.", [])


def test_ernie_calls_stand_outside_the_response(model):
    reply = model.reply(f"Hm.\n</think>\n<response>\nLike {CALL}\n</response>\n\n{CALL}\n\n{CALL}\n", **ERNIE)
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.\n", f"Like {CALL}", [CALLED, CALLED])
    reply = model.reply(f"Hm.\n</think>\n\n\n{CALL}\n", **ERNIE)
    assert (reply.text, reply.calls, reply.finish) == ("", [CALLED], TOOL_CALLS)


def test_reasoning_markers_in_a_call_and_after_it_are_text(model):
    arguments = '{"a": "<think>b"}'
    written = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call><think>Hm.</think>Done.'
    for spelling in (written, written.encode()):
        reply = model.reply(spelling, tool_use=TOOLS, reasoning={"parser": "think", "state": "UNOPENED"})
        assert (reply.calls, reply.reasoning, reply.text) == ([["f", arguments]], "", "<think>Hm.</think>Done.")


def test_under_a_grammar_a_call_may_still_follow_ernies_response(model):
    written = f"Hm.</think><response>\nOne.\n</response>\n\n{CALL}\n"
    for spelling in (written, written.encode()):
        reply = model.reply(spelling, grammar="any", **ERNIE)
        assert (reply.text, reply.calls) == ("One.", [CALLED])
