"""Embedding calls, and images on their way from a preprocessor through prefill to decode."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cleave.cluster.service import new_member
from cleave.errors import ContextLengthExceeded
from cleave.preprocessor.core import Preprocessor
from cleave.preprocessor.service import Servicer
from cleave.rpc.server import listen
from cleave.rpc.status import from_rpc
from cleave.v1.inference_pb2 import Chat, Content, Message, Pooling, Prompt, Reporting, Request, Sampling
from cleave.v1.job_pb2 import Job
from cleave.v1.prefill_pb2 import EmbedJobs
from cleave.v1.prefill_pb2_grpc import PrefillStub
from cleave.v1.preprocessor_pb2 import PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub, add_PreprocessorServicer_to_server
from tests.checkpoints import tiny_checkpoint
from tests.drawings import data_url, pattern, saved
from tests.engine.jobs import generate, load, make_start, tokens
from tests.preprocessor.asking import whole_jobs
from tests.vision_checkpoints import tiny_vision_checkpoint
from tests.workers import Hosted, eventually, link_to


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def embedding_jobs(prefill, *lengths):
    pooling = Pooling(method=Pooling.MEAN, normalize=True)
    return [Job(token_ids=tokens(length), pooling=pooling, model_key=prefill.member.model_key) for length in lengths]


def embed(prefill, jobs):
    return PrefillStub(prefill.channels.get(prefill.peer)).Embed(EmbedJobs(jobs=jobs))


async def test_embeddings_come_in_the_order_of_their_jobs(text_model):
    async with Hosted("prefill", text_model, max_num_batched_tokens=32) as prefill:
        jobs = embedding_jobs(prefill, 90, 1, 40, 3)
        assert list((await embed(prefill, jobs)).embeddings) == load(text_model).embed(jobs, {})
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await embed(prefill, embedding_jobs(prefill, 5, 2049))
        assert isinstance(from_rpc(raised.value, prefill.peer), ContextLengthExceeded)
        await prefill.idle()


async def test_a_cancelled_embedding_call_stops_its_work(text_model):
    async with Hosted("prefill", text_model, max_num_batched_tokens=32) as prefill:
        prefill.allow(1)
        call = embed(prefill, embedding_jobs(prefill, 100, 100))
        await eventually(lambda: prefill.load.queued_tokens == 168)
        call.cancel()
        await prefill.idle()
        assert prefill.load.queued_tokens == 0


class Vision:
    """A preprocessor, a prefill worker and a link to a decode worker."""

    def __init__(self, model, prefill, link, core, source):
        self.prefill, self.link, self.source, self._core = prefill, link, source, core
        self.local = load(model, enable_prefix_caching=False)
        self.encoded = 0
        encoder = prefill.engine._runner.model
        self._encode, encoder.encode_media = encoder.encode_media, self._count

    async def prepare(self, *seeds):
        """A start with these images, its result in one process, and the call that holds its pixels."""
        parts = [part for seed in seeds for part in image(seed)]
        request = Request(
            prompts=[Prompt(chat=Chat(messages=[Message(role="user", content=parts)]))],
            sampling=Sampling(n=2, max_tokens=12, temperature=1, seed=1, ignore_eos=True),
            reporting=Reporting(logprobs=1),
        )
        call = PreprocessorStub(self.prefill.channels.get(self.source)).Prepare(PrepareRequest(request=request))
        start = make_start(whole_jobs(await call.read())[0], indices=(0, 1), prefill=self.prefill.peer)
        results = generate(self.local, start, pixels=self._core.prepare(PrepareRequest(request=request)).pixels)
        assert len(results[0].token_ids) == 12
        return start, [results[0], results[1]], call

    def _count(self, pixels):
        self.encoded += 1
        return self._encode(pixels)


def image(seed):
    return [Content(image_url=data_url(saved(pattern(140, 112, seed)))), Content(text=" and then some words" * 5)]


@pytest.fixture(params=["smolvlm", "qwen-vl", "ernie-vl-pt"])
async def vision(request, tmp_path):
    model = tiny_vision_checkpoint(request.param, tmp_path)
    async with contextlib.AsyncExitStack() as stack:
        prefill = await stack.enter_async_context(Hosted("prefill", model, max_num_batched_tokens=7))
        decode = await stack.enter_async_context(Hosted("decode", model, local_prefill_tokens=10_000))
        core, member = Preprocessor(prefill.settings, prefill.engine.checkpoint), new_member("preprocessor")
        server = grpc.aio.server()
        add_PreprocessorServicer_to_server(Servicer(core, member, stack.enter_context(ThreadPoolExecutor(1))), server)
        member.peer.address = listen(server, prefill.settings)
        await server.start()
        stack.push_async_callback(server.stop, None)
        yield Vision(model, prefill, await stack.enter_async_context(link_to(decode.member)), core, member.peer)


async def test_prefill_encodes_each_uncached_image_once_and_decode_needs_no_pixels(vision):
    start, expected, holding = await vision.prepare(1, 2, 1)
    assert await vision.link.generate(start) == expected and vision.encoded == 2

    other, other_expected, _ = await vision.prepare(1, 3)
    assert await vision.link.generate(other) == other_expected and vision.encoded == 3

    replay = make_start(start.job, replay=expected[0].token_ids[:5], prefill=vision.prefill.peer)
    replay.job.cache_salt = "so that it is computed again"
    assert (await vision.link.generate(replay))[0].scores == expected[0].scores[5:] and vision.encoded == 5
    holding.cancel()


@pytest.mark.parametrize("vision", ["smolvlm"], indirect=True)
async def test_pixels_that_are_gone_or_do_not_fit_fail_only_their_request(vision):
    start, expected, holding = await vision.prepare(1)
    gone, misfit = make_start(start.job, 2, prefill=start.prefill), make_start(start.job, 3, prefill=start.prefill)
    gone.job.media[0].digest = b"unknown"
    misfit.job.cache_salt = "apart"
    del misfit.job.media[0].rows[-1]
    *results, lost, failed = await vision.link.generate(start, gone, misfit)
    assert results == expected and failed.failure.kind == "internal_error"
    assert (lost.failure.kind, lost.failure.member) == ("peer_lost", vision.source.id)
    await vision.prefill.idle()
    holding.cancel()
