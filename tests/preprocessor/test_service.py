"""The preprocessor over real gRPC."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cleave.cluster.service import new_member
from cleave.errors import ContextLengthExceeded, PeerUnavailable
from cleave.preprocessor.service import Servicer
from cleave.rpc.status import from_rpc
from cleave.v1.preprocessor_pb2 import PixelsRequest, PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub, add_PreprocessorServicer_to_server
from tests.drawings import data_url, pattern, saved
from tests.preprocessor.asking import Model, chat, request, user
from tests.vision_checkpoints import tiny_vision_checkpoint

MEMBER = new_member("preprocessor")
IMAGE = {"image_url": data_url(saved(pattern(56, 56)))}


@pytest.fixture
async def served(tmp_path):
    model = Model(tiny_vision_checkpoint("qwen2_5_vl", tmp_path), cache_dir=tmp_path / "cache")
    with ThreadPoolExecutor(2) as threads:
        servicer, server = Servicer(model.preprocessor, MEMBER, threads), grpc.aio.server()
        add_PreprocessorServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            yield PreprocessorStub(channel), servicer
        await server.stop(None)


def prepare(stub, prompt):
    return stub.Prepare(PrepareRequest(request=request(prompt)))


async def until_requests(servicer, count):
    async with asyncio.timeout(30):
        while servicer.requests != count:
            await asyncio.sleep(0.01)


async def test_call_without_images_ends_at_once(served):
    stub, _ = served
    assert [len(prepared.jobs) async for prepared in prepare(stub, "Hello")] == [1]


async def test_refusal_crosses_the_call_whole(served):
    stub, _ = served
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await prepare(stub, [9] * 100_000).read()
    error = from_rpc(raised.value, MEMBER.peer)
    assert (type(error), error.param) == (ContextLengthExceeded, "prompt")


async def test_pixels_are_held_until_the_last_call_that_names_them_ends(served):
    stub, servicer = served
    first, second = (prepare(stub, chat(user(IMAGE, text))) for text in ("<|image_pad|>", "b"))
    job = (await first.read()).jobs[0]
    await second.read()
    assert job.media_source == MEMBER.peer
    wanted = PixelsRequest(digest=job.media[0].digest)

    first.cancel()
    await until_requests(servicer, 1)
    assert (await stub.FetchPixels(wanted)).shape[-1] == 3

    second.cancel()
    await until_requests(servicer, 0)
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await stub.FetchPixels(wanted)
    assert isinstance(from_rpc(raised.value, MEMBER.peer), PeerUnavailable)
