"""A client that leaves takes its work with it. Each request here would run for minutes if it did not."""

import json
import socket
from urllib.parse import urlsplit

import grpc
import pytest

from cleave.v1 import inference_pb2 as api
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.launch import until
from tests.gateway.wire import FRANCE

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def send(cluster, path, body, missing=0):
    data, url = json.dumps(body).encode(), urlsplit(cluster.url)
    connection = socket.create_connection((url.hostname, url.port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + missing}\r\n\r\n".encode() + data
    )
    return connection


def holding(cluster, role):
    return cluster.members(role)[0]["blocks_held"]


def assert_all_is_given_back(cluster):
    def held():
        return [member for member in cluster.members() if member["requests"] or member.get("blocks_held")]

    until(lambda: not held(), 30, lambda: str(held()))
    assert "Traceback" not in cluster.log


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": FRANCE, "stream": True}),
        ("/v1/completions", {"prompt": FRANCE, "n": 2}),
        ("/v1/responses", {"input": FRANCE, "max_output_tokens": 8000}),
    ],
    ids=["streamed", "whole", "response"],
)
def test_leaving_during_decode(cluster, path, body):
    with send(cluster, path, body | ENDLESS):
        until(lambda: holding(cluster, "decode"))
    assert_all_is_given_back(cluster)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"])
def test_leaving_during_prefill_when_nothing_has_been_sent(cluster, path):
    prompts = [list(range(start, start + 7000)) for start in range(100, 104)]
    body = {"prompt": prompts, "input": prompts, "stream": True, "add_special_tokens": False}
    with send(cluster, path, body) as connection:
        until(lambda: holding(cluster, "prefill"))
        with pytest.raises(BlockingIOError):
            connection.recv(1, socket.MSG_DONTWAIT)
    assert_all_is_given_back(cluster)


def test_leaving_before_the_body_is_whole(cluster):
    send(cluster, "/v1/completions", {"prompt": FRANCE} | ENDLESS, missing=10).close()
    assert_all_is_given_back(cluster)


def test_a_grpc_call_that_is_cancelled_or_runs_out_of_time(cluster):
    request = api.Request(prompts=[api.Prompt(text=FRANCE)], sampling=api.Sampling(**ENDLESS))
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        cancelled, hurried = (
            InferenceStub(channel).Generate(request),
            InferenceStub(channel).Generate(request, timeout=1),
        )
        until(lambda: holding(cluster, "decode"))
        cancelled.cancel()
        assert hurried.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert_all_is_given_back(cluster)
