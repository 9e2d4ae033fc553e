"""/v1/responses through OpenAI's SDK."""

import json
from typing import Literal

from openai.types.responses import Response
from pydantic import BaseModel

from tests.gateway.wire import HELLO, WEATHER


class Trip(BaseModel):
    city: Literal["Paris", "Rome"]


def test_a_response_says_what_the_chat_says(cluster):
    same = {"model": cluster.model, "temperature": 0, "top_logprobs": 1}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = cluster.client.chat.completions.create(**same, messages=messages, max_tokens=2, logprobs=True)
    raw = cluster.client.responses.with_raw_response.create(
        **same, instructions="Be brief.", input="Say hello.", max_output_tokens=2, metadata={"a": "b"}
    )
    response = Response.model_validate_json(raw.content)
    assert response.output_text == chat.choices[0].message.content
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == [
        entry.logprob for entry in chat.choices[0].logprobs.content
    ]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 2)
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})


def test_the_helpers_parse_a_structured_reply(cluster):
    fields = {"model": cluster.model, "input": HELLO, "text_format": Trip, "temperature": 0, "max_output_tokens": 40}
    whole = cluster.client.responses.parse(**fields)
    with cluster.client.responses.stream(**fields) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()
    assert isinstance(whole.output_parsed, Trip)
    assert (final.status, final.output_parsed, text) == ("completed", whole.output_parsed, whole.output_text)


def test_a_function_call_goes_back_in_with_its_output(cluster):
    fields = {"model": cluster.model, "tools": [{"type": "function", **WEATHER}], "temperature": 0}
    forced = {"type": "function", "name": "weather"}
    with cluster.client.responses.stream(**fields, input=HELLO, tool_choice=forced, max_output_tokens=60) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Paris", "Rome")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    second = cluster.client.responses.create(**fields, input=[*HELLO, call, result], max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.input_tokens + 20
