"""cleave.v1.Inference over a real channel."""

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
