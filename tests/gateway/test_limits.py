"""Each stated limit lets its own figure in and refuses one more, over HTTP and gRPC alike."""

import json
import re
import tracemalloc
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleave.errors import InvalidRequest
from cleave.gateway.http.decoding import decode_json
from cleave.protocol import limits
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.completions.body import CompletionBody
from cleave.v1.inference_pb2 import Chat, Content, Message, OutputFormat, Prompt, Request, Sampling, Tool
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.wire import HELLO, nested, refusal

CALL = {"function": {"name": "f"}}


def padded(length):
    return {"a": "x" * (length - len('{"a":""}'))}


# The limit, the field that the error names, and a body with a given amount of the limited thing.
CASES = [
    (2048, "prompt", lambda n: {"prompt": ["a"] * n}),
    (128, "n", lambda n: {"n": n}),
    (10_000, "messages", lambda n: {"messages": HELLO * n}),
    (
        50_000,
        "messages",
        lambda n: {"messages": [*HELLO, {"role": "user", "content": [{"type": "text", "text": ""}] * (n - 1)}]},
    ),
    (20_000, "messages", lambda n: {"messages": [{"role": "assistant", "tool_calls": [CALL] * m} for m in (1, n - 1)]}),
    (1024, "tools", lambda n: {"tools": [CALL] * n}),
    (4 << 20, "tools", lambda n: {"tools": [{"function": {"name": "f", "parameters": padded(n)}}]}),
    (256, "stop", lambda n: {"stop": ["a"] * n}),
    (4096, "stop", lambda n: {"stop": "你" * n}),
    (4096, "stop_token_ids", lambda n: {"stop_token_ids": [1] * n}),
    (16_384, "logit_bias", lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    (4096, "bad_words", lambda n: {"bad_words": ["a"] * n}),
    (256, "bad_words", lambda n: {"bad_words": ["a" * n]}),
    (16_384, "guided_choice", lambda n: {"guided_choice": ["a"] * n}),
    (1 << 20, "guided_grammar", lambda n: {"guided_grammar": "a" * n}),
    (1 << 20, "guided_json", lambda n: {"guided_json": padded(n)}),
    (128, "guided_json", lambda n: {"guided_json": json.dumps(nested(n))}),
    (4 << 20, "chat_template_kwargs", lambda n: {"chat_template_kwargs": padded(n)}),
    (1 << 16, "logits_processors_args", lambda n: {"logits_processors_args": padded(n)}),
    (4096, "think_stop_sentence", lambda n: {"logits_processors_args": {"think_stop_sentence": "a" * n}}),
    (1024, "cache_salt", lambda n: {"cache_salt": "a" * n}),
    (128, None, lambda n: {"unknown": nested(n - 1)}),
    (250_000, None, lambda n: {"unknown": [[]] * (n - 4)}),
]


@pytest.mark.parametrize(("most", "param", "fields"), CASES)
def test_a_limit_is_exact_and_named(cluster, most, param, fields):
    def body(amount):
        given = fields(amount)
        return given if "prompt" in given else {"messages": HELLO} | given

    kind, path = (CompletionBody, "/v1/completions") if param == "prompt" else (ChatBody, "/v1/chat/completions")
    limits.check_request(kind.parse(decode_json(json.dumps(body(most)).encode())).to_request())
    error = refusal(cluster.http.post(path, json=body(most + 1)))
    assert error["param"] == param
    assert f"limit of {most} " in error["message"]


@pytest.mark.parametrize(
    ("most", "request_"),
    [
        (2048, Request(prompts=[Prompt(text="a")] * 2049)),
        (4096, Request(prompts=[Prompt(text="a")] * 33, sampling=Sampling(n=128))),
        (10_000, Request(prompts=[Prompt(chat=Chat(messages=[Message(content=[Content()])] * 5001))] * 2)),
        (1024, Request(prompts=[Prompt(chat=Chat(tools=[Tool()] * 1025))])),
        (256, Request(sampling=Sampling(stop=["a"] * 257))),
        (128, Request(format=OutputFormat(json_schema="[" * 100_000))),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_grpc_has_the_same_limits(cluster, most, request_):
    with grpc.insecure_channel(cluster.grpc_address) as channel, pytest.raises(grpc.RpcError) as raised:
        list(InferenceStub(channel).Generate(request_))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert f"limit of {most} " in raised.value.details()


@pytest.mark.parametrize("unit", [b"[", b"[],", b"0,", b'"",', b'"', b'"[",'])
def test_a_full_body_of_small_values_is_refused_without_being_built(unit):
    body = b"[" + unit * ((32 << 20) // len(unit))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="over the limit"):
            decode_json(body)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


@given(text=st.text('[]{}",\\a'))
def test_brackets_and_quotes_in_strings_are_not_nesting(text):
    def body(depth):
        return json.dumps([text + "[" * 200, {text: text}, nested(depth - 1)]).encode()

    limits.check_json(body(128), "")
    with pytest.raises(InvalidRequest, match="128 levels"):
        limits.check_json(body(129), "")


def test_the_manual_states_every_limit():
    table = (Path(__file__).parents[2] / "docs" / "api.md").read_text().partition("## Limits")[2]
    stated = {int(figure.replace(",", "")) for figure in re.findall(r"\d[\d,]*", table)}
    assert {value for name, value in vars(limits).items() if name.isupper() and name[0] != "_"} <= stated
