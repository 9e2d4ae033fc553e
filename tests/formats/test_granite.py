"""A tool loop on Granite 3.1's real weights, where the model chooses what to call."""

import json

import pytest

from tests.cluster.launch import Cluster
from tests.reference.make_chats import GRANITE

pytestmark = pytest.mark.models

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CLOCK = {"name": "get_time", "parameters": CITY, "description": "The current time in a city"}
BLOCK = 16


@pytest.fixture(scope="module")
def granite():
    with Cluster("--block-size", BLOCK, model=GRANITE) as cluster:
        yield cluster


@pytest.mark.parametrize("strict", [{}, {"strict": True}], ids=["loose", "strict"])
def test_a_tool_loop_ends_with_an_answer_and_its_second_turn_is_cached(granite, strict):
    chats, messages = granite.client.chat.completions, [{"role": "user", "content": "What time is it in Oslo?"}]
    tools = [{"type": "function", "function": CLOCK | strict}]
    fields = {"model": GRANITE, "temperature": 0, "max_tokens": 60, "tools": tools}

    first = chats.create(messages=messages, **fields)
    with chats.stream(messages=messages, **fields) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (first.choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_time", {"city": "Oslo"})
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")

    called = first.choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": '{"time": "14:37"}'}
    second = chats.create(messages=[*messages, called, result], **fields)
    assert (second.choices[0].finish_reason, "37" in second.choices[0].message.content) == ("stop", True)
    prefilled = first.usage.prompt_tokens - 1  # decode runs the last
    assert second.usage.prompt_tokens_details.cached_tokens >= prefilled // BLOCK * BLOCK
