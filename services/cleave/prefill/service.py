"""The prefill worker's gRPC shell: each call owns its sequences, which run on the engine's thread."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import grpc

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.service import new_member, run_service
from cleave.engine.base import Engine
from cleave.engine.loading import load_engine
from cleave.engine.paged import PagedEngine
from cleave.engine.pooling import Pooled
from cleave.engine.prompt import Prompt
from cleave.engine.sequence import Sequence
from cleave.engine.thread import EngineThread
from cleave.errors import CleaveError, InvalidRequest, PeerLost, PeerUnavailable
from cleave.kv.handles import TransferError
from cleave.kv.sender import Sender, open_sender
from cleave.prefill.pixels import fetch_pixels
from cleave.rpc.channels import Channels
from cleave.rpc.status import reporting
from cleave.settings import Settings
from cleave.telemetry.metrics import PREFILL_TOKENS
from cleave.telemetry.stopwatch import Stopwatch
from cleave.telemetry.tracing import Span
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.inference_pb2 import Embedding
from cleave.v1.job_pb2 import Job
from cleave.v1.prefill_pb2 import PoolRequest, PoolResponse, Prefilled, PrefillReply, PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server


@dataclass(frozen=True)
class _Progress:
    """A sequence's state at the end of a step, for the call that owns it."""

    sequence: Sequence
    error: CleaveError | None
    lacking: list[bytes]  # the pictures whose pixels it waits for
    blocks: list[int]  # that nothing will write to again, from the sequence's start
    done: bool
    embedding: Embedding | None


class PrefillService(PrefillServicer):
    def __init__(
        self, settings: Settings, member: Member, engine: Engine, channels: Channels, sender: Sender | None
    ) -> None:
        self.thread = EngineThread(engine.step, settings.step_timeout)
        self._loop = asyncio.get_running_loop()
        self._block_size = settings.block_size
        self._member = member
        self._engine = engine
        self._channels = channels
        self._sender = sender
        self._calls = 0

    def load(self) -> Load:
        load = self._engine.load()
        load.requests = self._calls
        load.blocks_sent = self._sender.blocks_sent if self._sender else 0
        return load

    async def Prefill(  # type: ignore[override]  # the stubs do not know of context.write
        self, request: PrefillRequest, context: "grpc.aio.ServicerContext[PrefillRequest, PrefillReply]"
    ) -> None:
        async with reporting(context):
            me, token_ids = self._member.peer.id, [*request.job.token_ids, *request.generated]
            if self._sender is None or request.fingerprint != self._engine.fingerprint:
                mine = self._engine.fingerprint
                raise PeerUnavailable(f"{me} has the fingerprint {mine}, not {request.fingerprint}.", member=me)
            if request.generated and len(token_ids) > (most := self._engine.checkpoint.max_model_len):
                raise PeerUnavailable(f"{me} has --max-model-len {most}, which this reply has outgrown.", member=me)
            self._accept(request.job, token_ids)
            if request.first_block * self._block_size >= len(token_ids) - 1:
                raise InvalidRequest("No block is asked for.", param="first_block")
            news: asyncio.Queue[_Progress] = asyncio.Queue()
            prompt = Prompt(request.job, token_ids, partial(self._hear, news), scored=request.score)
            prompt.pinned = True
            stopwatch = Stopwatch()
            with self._running([prompt], "prefill") as span, self._sender.transfer(request.first_block) as transfer:
                await context.write(PrefillReply(lease=transfer.lease))
                try:
                    while True:
                        progress = await self._next(news)
                        stopwatch.admitted()
                        timing = stopwatch.read()
                        await transfer.send(progress.blocks)
                        if progress.done:
                            break
                    await transfer.finish()
                except TransferError as error:
                    raise PeerLost(f"The KV hand-off from {me} failed: {error}.", member=me) from None
                PREFILL_TOKENS.inc(prompt.work)
                span.note(computed_tokens=prompt.work, queue_seconds=timing.queue, prefill_seconds=timing.prefill)
                prefilled = Prefilled(computed_tokens=prompt.work, scores=prompt.scores, timing=timing)
                await context.write(PrefillReply(prefilled=prefilled))

    async def Pool(
        self, request: PoolRequest, context: "grpc.aio.ServicerContext[PoolRequest, PoolResponse]"
    ) -> PoolResponse:
        async with reporting(context):
            for job in request.jobs:
                self._accept(job, list(job.token_ids))
            news: asyncio.Queue[_Progress] = asyncio.Queue()
            sequences: list[Sequence] = [Pooled(job, partial(self._hear, news)) for job in request.jobs]
            embeddings: dict[Sequence, Embedding] = {}
            with self._running(sequences, "pool"):
                while len(embeddings) < len(sequences):
                    progress = await self._next(news)
                    if progress.embedding is not None:
                        embeddings[progress.sequence] = progress.embedding
        return PoolResponse(embeddings=[embeddings[sequence] for sequence in sequences])

    def _accept(self, job: Job, token_ids: list[int]) -> None:
        me = self._member.peer.id
        if self._member.draining:
            raise PeerUnavailable(f"{me} is draining.", member=me)
        if job.model_key != self._member.model_key:
            raise PeerUnavailable(f"{me} serves another model.", member=me)
        self._engine.check(job, token_ids)

    @contextmanager
    def _running(self, sequences: list[Sequence], name: str) -> Iterator[Span]:
        job = sequences[0].job if sequences else Job()
        self._calls += 1
        self.thread.post(partial(self._add, sequences))
        try:
            with Span(name, job.traceparent, job.request_id) as span:
                yield span
        finally:
            self.thread.post(partial(self._remove, sequences))

    def _end_call(self) -> None:
        self._calls -= 1

    async def _next(self, news: asyncio.Queue[_Progress]) -> _Progress:
        progress = await news.get()
        if progress.error is not None:
            raise progress.error
        sequence = progress.sequence
        if progress.lacking and sequence.pictures is not None:
            sequence.pictures.pixels = await fetch_pixels(self._channels, sequence.job.media_source, progress.lacking)
            self.thread.post(partial(self._resume, sequence))
        return progress

    # On the engine's thread:

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._engine.add(sequence)

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._engine.remove(sequence)
        self._loop.call_soon_threadsafe(self._end_call)

    def _resume(self, sequence: Sequence) -> None:
        sequence.paused = False

    def _hear(self, news: asyncio.Queue[_Progress], sequence: Sequence) -> None:
        pictures, done, embedding = sequence.pictures, not sequence.remaining, None
        # Only now is it known which pictures the cache does not cover.
        lacking = pictures.needed(sequence.computed) if pictures and not pictures.pixels and not done else []
        sequence.paused = bool(lacking)
        blocks = sequence.blocks[: None if done else sequence.computed // self._block_size].tolist()
        if done and isinstance(sequence, Pooled):
            embedding = sequence.take_embedding()
            self._engine.remove(sequence)  # the call's later jobs may need the room
        progress = _Progress(sequence, sequence.error, lacking, blocks, done, embedding)
        self._loop.call_soon_threadsafe(news.put_nowait, progress)


async def run(settings: Settings) -> None:
    checkpoint = open_checkpoint(settings, weights=True)
    engine = load_engine(settings, checkpoint, "prefill")
    gc.freeze()
    member = new_member("prefill")
    member.model_key, member.fingerprint, member.slots = checkpoint.key, engine.fingerprint, settings.max_num_seqs
    member.max_model_len = checkpoint.max_model_len
    async with AsyncExitStack() as stack:
        stack.callback(engine.close)
        channels = Channels(settings)
        stack.push_async_callback(channels.close)
        sender = None
        if isinstance(engine, PagedEngine):
            sender = await stack.enter_async_context(open_sender(settings, engine.memory, engine.fingerprint))
        service = PrefillService(settings, member, engine, channels, sender)
        stack.enter_context(service.thread)
        await run_service(settings, member, partial(add_PrefillServicer_to_server, service), service.load)
