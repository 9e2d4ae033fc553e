"""Bodies become the typed request."""

import json

import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given
from hypothesis import strategies as st

from cleave.errors import InvalidRequest
from cleave.gateway.http.decoding import decode_json
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.pooling.body import PoolingBody
from cleave.protocol.responses.body import ResponseBody
from cleave.protocol.tokens.body import TokenizeBody
from tests.gateway.wire import HELLO, WEATHER

SMALLEST = {
    ChatBody: {"messages": HELLO},
    CompletionBody: {"prompt": "a"},
    ResponseBody: {"input": "a"},
    PoolingBody: {"input": "a"},
    TokenizeBody: {"prompt": "a"},
}


def typed(kind=ChatBody, **fields):
    request = kind.parse(SMALLEST[kind] | fields).to_request()
    return MessageToDict(request, preserving_proto_field_name=True)


def test_every_sampling_field_arrives():
    same = {
        "n": 2,
        "max_tokens": 9,
        "min_tokens": 3,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.75,
        "min_p": 0.125,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "repetition_penalty": 1.5,
        "logit_bias": {"5": -3.0},
        "stop": ["a", "b"],
        "stop_token_ids": [4],
        "bad_words": ["c"],
        "ignore_eos": True,
    }
    assert typed(**same, seed=-(2**63))["sampling"] == same | {"seed": str(-(2**63))}


def test_zero_is_not_taken_for_absent():
    request = typed(CompletionBody, temperature=0, seed=0, max_tokens=0, logprobs=0, reasoning_max_tokens=0)
    assert request["sampling"] == {"temperature": 0, "seed": "0", "max_tokens": 0}
    assert (request["reporting"], request["reasoning"]) == ({"logprobs": 0}, {"reasoning_max_tokens": 0})


@pytest.mark.parametrize("kind", [ChatBody, ResponseBody, PoolingBody, TokenizeBody])
def test_null_and_unknown_fields_change_nothing(kind):
    nulls = {name: None for name in [*kind.model_fields, *kind.unsupported] if name not in SMALLEST[kind]}
    assert typed(kind, **nulls, brand_new_field={"a": 1}) == typed(kind)


def test_a_text_completion_has_16_tokens_unless_told_otherwise():
    assert typed(CompletionBody)["sampling"] == {"max_tokens": 16}
    assert typed(CompletionBody, max_tokens=None)["sampling"] == {}


def test_the_smallest_budget_counts_under_any_name():
    arguments = {"thinking_budget": 10, "think_stop_sentence": "思考已结束", "mine": [1]}
    request = typed(logits_processors_args=arguments, thinking_token_budget=-1, thinking_budget_tokens=7)
    assert request["reasoning"] == {"thinking_budget": 7, "think_stop_sentence": "思考已结束"}
    assert json.loads(request["sampling"]["logits_processors_args"]) == arguments


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, {"json_schema": "{}"}),
        ({"guided_json": {"z": 1, "a": 2}}, {"json_schema": '{"z":1,"a":2}'}),
        ({"guided_json": '{"a": 2}'}, {"json_schema": '{"a": 2}'}),
        ({"guided_regex": "a+", "response_format": {"type": "text"}}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choice": {"options": ["a"]}}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
        ({"structured_outputs": {"json": {}}}, {"json_schema": "{}"}),
        ({"structured_outputs": {"json_object": True}}, {"json_object": True}),
        ({"structured_outputs": {"choice": ["a"], "regex": None}}, {"choice": {"options": ["a"]}}),
    ],
)
def test_each_spelling_of_structured_output(fields, expected):
    assert typed(**fields).get("format") == expected


def test_parts_and_past_tool_calls_keep_their_order():
    parts = [
        {"type": "image_url", "image_url": {"url": "data:a", "detail": "low"}},
        {"type": "text", "text": "and"},
        {"type": "video_url", "video_url": {"url": "data:b"}},
    ]
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert typed(messages=messages)["prompts"][0]["chat"]["messages"] == [
        {"role": "user", "content": [{"image_url": "data:a"}, {"text": "and"}, {"video_url": "data:b"}]},
        {"role": "assistant", "tool_calls": [{"id": "c1", "name": "weather", "arguments": '{"city":"Rome"}'}]},
    ]


def test_response_items_give_the_same_request_as_the_chat_they_stand_for():
    items = [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Both?"}, {"type": "input_image", "image_url": "u"}],
        },
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Two calls."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
        *({"type": "function_call", "call_id": name, "name": "weather", "arguments": "{}"} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": "sun"} for name in "ab"),
    ]
    calls = [{"id": name, "function": {"name": "weather", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Both?"}, {"type": "image_url", "image_url": "u"}]},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Two calls.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": "sun"} for name in "ab"),
    ]
    assert typed(
        ResponseBody,
        input=items,
        instructions="Be brief.",
        tools=[{"type": "function", **WEATHER}],
        tool_choice={"type": "function", "name": "weather"},
        text={"format": {"type": "json_schema", "name": "x", "schema": {"type": "object"}}},
        reasoning={"effort": "low"},
        max_output_tokens=5,
    ) == typed(
        messages=messages,
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        guided_json={"type": "object"},
        reasoning_effort="low",
        max_completion_tokens=5,
    )


def test_a_python_caller_is_refused_a_lone_surrogate_too():
    with pytest.raises(InvalidRequest, match="surrogate") as raised:
        typed(messages=[{"role": "user", "content": "\ud800"}])
    assert raised.value.param == "messages[0].content"


_WORDS = st.sampled_from(["type", "text", "function", "name", "role", "content", "json_schema", "schema", "1", "json"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("kind", SMALLEST)
@given(data=st.data())
def test_any_value_in_any_field_is_taken_or_refused_by_name(kind, data):
    field = data.draw(st.sampled_from(list(kind.model_fields)))
    body = json.dumps(SMALLEST[kind] | {field: data.draw(_JSON)}).encode()
    try:
        kind.parse(decode_json(body)).to_request().SerializeToString()
    except InvalidRequest as error:
        assert f"`{field}" in error.message
