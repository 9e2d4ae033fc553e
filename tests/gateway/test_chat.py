"""/v1/chat/completions through OpenAI's SDK."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from tokenizers import Tokenizer

from tests.gateway.wire import HELLO, WEATHER, event_data

TOOLS = [{"type": "function", "function": WEATHER}]


class Trip(BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture
def ask(cluster):
    def create(messages=HELLO, max_tokens=4, temperature=0, **fields):
        return cluster.client.chat.completions.create(
            model=cluster.model, messages=messages, max_tokens=max_tokens, temperature=temperature, **fields
        )

    return create


def test_ids_text_logprobs_and_usage_tell_one_story(ask, smol):
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    reply = ask(messages, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True, "ignore_eos": True})
    tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))
    choice = reply.choices[0]
    prompt = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert choice.message.prompt_token_ids == tokenizer.encode(prompt).ids
    assert choice.message.content == tokenizer.decode(choice.message.completion_token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(choice.message.prompt_token_ids), 4)
    assert choice.finish_reason == "length"
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    for entry in choice.logprobs.content:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
        assert second.logprob < best.logprob
    assert reply.id == f"chatcmpl-{reply._request_id}"


def test_the_stream_helper_gives_the_whole_reply(cluster):
    fields = {"model": cluster.model, "messages": HELLO, "n": 3, "seed": 1, "temperature": 1.5, "logprobs": True}
    fields |= {"max_completion_tokens": 4, "extra_body": {"return_token_ids": True}}
    whole = cluster.client.chat.completions.create(**fields)
    with cluster.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def gist(reply):
        return reply.usage.total_tokens, [
            (c.index, c.message.role, c.message.content, c.message.completion_token_ids, c.logprobs.content)
            for c in reply.choices
        ]

    assert gist(streamed) == gist(whole)
    assert len({choice.message.content for choice in whole.choices}) > 1


def test_a_stream_is_framed_as_openai_s(cluster):
    body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True, "stream": True}
    response = cluster.http.post("/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}})
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, usage, done = event_data(response.content)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk["model"], chunk["usage"]) for chunk in chunks} == {(cluster.model, None)}
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")


def test_running_usage_ends_at_the_total(ask):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, total = ask(n=2, stream=True, stream_options=options, extra_body={"ignore_eos": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, 8)
    assert chunks[-1].usage == total.usage
    assert not any("prompt_token_ids" in chunk.choices[0].delta.model_extra for chunk in chunks)


def test_parse_returns_the_schema_s_object(cluster):
    reply = cluster.client.chat.completions.parse(
        model=cluster.model, messages=HELLO, response_format=Trip, temperature=0, max_tokens=40
    )
    assert isinstance(reply.choices[0].message.parsed, Trip)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["north", "south"]}, "north|south"),
        ({"structured_outputs": {"regex": "[0-9]{2}x"}}, "[0-9]{2}x"),
        ({"guided_grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_vllm_s_constraints_hold(ask, fields, pattern):
    assert re.fullmatch(pattern, ask(max_tokens=8, extra_body=fields).choices[0].message.content)


def test_a_tool_is_called_and_its_result_is_read(cluster, ask):
    with cluster.client.chat.completions.stream(
        model=cluster.model,
        messages=HELLO,
        tools=[openai.pydantic_function_tool(Trip)],
        tool_choice={"type": "function", "function": {"name": "Trip"}},
        temperature=0,
        max_tokens=60,
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Trip")
    assert call.function.parsed_arguments == Trip(**json.loads(call.function.arguments))

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Xylophone weather."}]
    reply = ask(history, max_tokens=1, tools=TOOLS, extra_body={"return_token_ids": True})
    prompt = cluster.http.post("/detokenize", json={"tokens": reply.choices[0].message.prompt_token_ids})
    assert "Xylophone weather." in prompt.json()["prompt"]


def test_a_tool_call_that_is_cut_off_ends_with_length(ask):
    assert ask(tools=TOOLS, tool_choice="required", max_tokens=12).choices[0].finish_reason == "length"


def test_logprobs_can_leave_the_tokens_unspelled(ask):
    reply = ask(max_tokens=1, logprobs=True, top_logprobs=1, extra_body={"include_logprobs_decode_token": False})
    (entry,) = reply.choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.top_logprobs[0].token) == ("", [], "")
    assert entry.logprob < 0


def test_a_cached_prefix_is_counted_once_and_only_under_its_salt(ask):
    def usage(salt):
        return ask(max_tokens=1, n=2, extra_body={"cache_salt": salt}).usage

    first, again, other = usage("chat one"), usage("chat one"), usage("chat two")
    assert first.prompt_tokens_details.cached_tokens == other.prompt_tokens_details.cached_tokens == 0
    assert 0 < again.prompt_tokens_details.cached_tokens <= again.prompt_tokens


def test_a_final_message_can_be_continued(ask, cluster):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    reply = ask(messages, max_tokens=1, extra_body={"continue_final_message": True, "return_token_ids": True})
    prompt = cluster.http.post("/detokenize", json={"tokens": reply.choices[0].message.prompt_token_ids})
    assert prompt.json()["prompt"].endswith("<|im_start|>assistant\nWell,")
