"""cleave.v1.Inference over a real channel."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from cleave.v1 import inference_pb2 as api
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.wire import FRANCE, FRANCE_IDS, PARIS, PARIS_IDS


@pytest.fixture
def channel(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return InferenceStub(channel)


def request(text=FRANCE, model="", **sampling):
    return api.Request(model=model, prompts=[api.Prompt(text=text)], sampling=api.Sampling(**sampling))


def test_generate_streams_the_reply_and_then_its_usage(cluster, stub):
    responses = list(stub.Generate(request(max_tokens=4, temperature=0)))
    deltas = [delta for response in responses for delta in response.deltas]
    assert [token for delta in deltas for token in delta.token_ids] == PARIS_IDS
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == (PARIS, api.LENGTH)
    assert (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens) == (5, 4)
    assert {(response.id, response.model) for response in responses} == {(responses[0].id, cluster.model)}


def test_the_other_calls_give_what_http_gives(cluster, stub):
    vector = cluster.client.embeddings.create(model=cluster.model, input=FRANCE).data[0].embedding
    assert stub.Embed(request()).embeddings[0].values == vector
    assert stub.Tokenize(request()).prompts[0].ids == FRANCE_IDS
    assert stub.Detokenize(api.DetokenizeRequest(tokens=FRANCE_IDS)).text == FRANCE
    assert stub.GetTokenizerInfo(api.TokenizerInfoRequest()).special_tokens["eos_token"] == "<|im_end|>"
    assert [model.id for model in stub.ListModels(api.ListModelsRequest()).models] == [cluster.model]


@pytest.mark.parametrize(
    ("bad", "status", "code", "param"),
    [
        (request(temperature=float("nan")), "INVALID_ARGUMENT", "invalid_request", "temperature"),
        (request(""), "INVALID_ARGUMENT", "invalid_request", "prompt"),
        (request(max_tokens=9000), "INVALID_ARGUMENT", "context_length_exceeded", "prompt"),
        (request(model="模" * 1000), "NOT_FOUND", "model_not_found", "model"),
    ],
    ids=["nan", "empty", "long", "model"],
)
def test_errors_have_standard_codes_and_name_the_field(stub, bad, status, code, param):
    with pytest.raises(grpc.RpcError) as raised:
        next(stub.Generate(bad))
    assert raised.value.code().name == status
    assert dict(raised.value.trailing_metadata()) == {"error-code": code, "error-param": param}


def test_a_message_past_grpc_s_default_size_is_read(stub):
    large = request()
    # Field 1000, five mebibytes long, as a newer client might send.
    large.MergeFromString(b"\xc2\x3e\x80\x80\xc0\x02" + bytes(5 << 20))
    assert stub.Tokenize(large).prompts[0].ids == FRANCE_IDS


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\x12\x00" * 600_000, "500000 protobuf fields"),
        (b"\xff" * 9, "not a valid"),
        (b"\xff" * 99_999, "not a valid"),
    ],
    ids=["swelling", "short", "long"],
)
def test_a_message_that_cannot_be_parsed_safely_is_refused(channel, message, cause):
    call = channel.unary_unary("/cleave.v1.Inference/Embed").future(message)
    assert (call.code().name, cause in call.details()) == ("INVALID_ARGUMENT", True)
    assert channel.unary_unary("/cleave.v1.Inference/Other").future(b"").code().name == "UNIMPLEMENTED"


def test_a_caller_s_request_id_comes_back_and_is_logged(cluster, stub):
    mine = ("x-request-id", "over-grpc")
    call = stub.Generate(request(max_tokens=1), metadata=[mine])
    assert next(call).id != "over-grpc" and mine in call.initial_metadata()
    list(call)
    assert mine in stub.Embed.future(request(""), metadata=[mine]).trailing_metadata()
    cluster.wait_for(r"Generate OK ok request_id=over-grpc .*workers=\S*decode-", 30)
    cluster.wait_for("Embed INVALID_ARGUMENT invalid_request request_id=over-grpc", 30)


def test_a_client_may_ping_as_often_as_it_likes(cluster):
    """Frames of RFC 9113: a length of three bytes, a type (4 SETTINGS, 6 PING, 7 GOAWAY), flags and a stream."""
    host, port = cluster.grpc_address.split(":")
    with socket.create_connection((host, port), timeout=30) as client, client.makefile("rb") as frames:
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0")
        for _ in range(20):
            client.sendall(b"\0\0\x08\6\0\0\0\0\0" + bytes(8))
            while (head := frames.read(9))[3:5] != b"\6\1":
                payload = frames.read(int.from_bytes(head[:3]))
                assert head[3] != 7, payload
            frames.read(8)


def test_reflection_shows_the_public_api_alone(channel):
    assert set(ProtoReflectionDescriptorDatabase(channel).get_services()) == {
        "cleave.v1.Inference",
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
    }


def test_health_follows_the_standard_protocol(channel):
    stub, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
    assert stub.Check(ask()).status == next(stub.Watch(ask(service="cleave.v1.Inference"))).status == 1
    with pytest.raises(grpc.RpcError) as raised:
        stub.Check(ask(service="other"))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
