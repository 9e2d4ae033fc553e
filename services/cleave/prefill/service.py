"""The prefill worker's gRPC shell: each call owns its sequences, which run on the engine's thread."""

import asyncio
import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import grpc

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.index import open_index
from cleave.cluster.service import new_member, run_service
from cleave.engine.adapters.service import AdapterService
from cleave.engine.base import Engine, check_member
from cleave.engine.embedding import EmbeddingSequence
from cleave.engine.fetches import Fetches
from cleave.engine.loading import load_engine
from cleave.engine.paged import PagedEngine
from cleave.engine.prompt import PromptSequence, WholePromptSequence
from cleave.engine.sequence import Sequence
from cleave.engine.thread import EngineThread
from cleave.errors import CleaveError, InvalidRequest, PeerLost, PeerUnavailable
from cleave.kv.exchange import KVExchange, open_exchange
from cleave.kv.sources.base import PrefixHolder
from cleave.kv.sources.fetcher import BlockFetcher, Fetch
from cleave.kv.transports.base import TransferError
from cleave.prefill.pixels import fetch_pixels
from cleave.rpc.channels import Channels
from cleave.rpc.status import reporting
from cleave.settings import Settings
from cleave.telemetry.metrics import PREFILL_TOKENS
from cleave.telemetry.stopwatch import Stopwatch
from cleave.telemetry.tracing import Span
from cleave.v1.blocks_pb2_grpc import add_BlocksServicer_to_server
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.job_pb2 import Job
from cleave.v1.prefill_pb2 import EmbedJobs, JobEmbeddings, Prefilled, PrefillReply, PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server


class _News(NamedTuple):
    """A sequence's state at the end of a step, for the call that owns it."""

    sequence: Sequence
    error: CleaveError | None
    lacking: list[bytes]  # the images whose pixels it waits for
    blocks: list[int]  # that nothing will write to again, from the sequence's start
    done: bool


class PrefillService(PrefillServicer):
    def __init__(
        self, settings: Settings, member: Member, engine: Engine, channels: Channels, exchange: KVExchange | None
    ) -> None:
        self.thread = EngineThread(self._step, settings.step_timeout)
        self._loop = asyncio.get_running_loop()
        self._block_size = settings.block_size
        self._member = member
        self._engine = engine
        self._channels = channels
        self._sender = exchange.sender if exchange else None
        self._lender = exchange.lender if exchange else None
        self.fetcher = BlockFetcher(exchange.sources if exchange else [], settings.block_size, self.thread.wake)
        self._fetches = Fetches(settings, engine, self.fetcher) if isinstance(engine, PagedEngine) else None
        self._calls: set[asyncio.Queue[_News]] = set()  # each until the engine has let go of its sequences
        self._owners: dict[Sequence, asyncio.Queue[_News]] = {}  # until they are done; for the engine's thread
        self._requests: dict[Sequence, PrefillRequest] = {}  # of callers with a cache, until they are done

    def load(self) -> Load:
        load = self._engine.load()
        load.requests = len(self._calls)
        load.blocks_sent = self._sender.blocks_sent if self._sender else 0
        if self._fetches is not None:
            self._fetches.add_to(load)
        return load

    def add_to(self, server: grpc.aio.Server) -> None:
        add_PrefillServicer_to_server(self, server)
        if self._lender is not None:
            add_BlocksServicer_to_server(self._lender, server)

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
            check_member(self._member, request.job)
            self._engine.check(request.job, token_ids)
            if request.first_block * self._block_size >= len(token_ids) - 1:
                raise InvalidRequest("No block is asked for.", param="first_block")
            job, stopwatch = request.job, Stopwatch()
            prompt = (
                WholePromptSequence(job, token_ids)
                if request.whole
                else PromptSequence(job, token_ids, scored=request.score)
            )
            prompt.preemptible = False  # handles name its blocks until the call ends
            if request.HasField("holder"):
                self._requests[prompt] = request
            with (
                self._running([prompt], "prefill") as (span, news),
                self._sender.transfer(request.first_block) as transfer,
            ):
                await context.write(PrefillReply(lease=transfer.lease))
                try:
                    async for blocks in news:
                        stopwatch.admitted()
                        timing = stopwatch.read()
                        await transfer.send(blocks)
                    await transfer.finish()
                except TransferError as error:
                    raise PeerLost(f"The KV transfer from {me} failed: {error}.", member=me) from None
                PREFILL_TOKENS.inc(prompt.work)
                span.note(computed_tokens=prompt.work, queue_seconds=timing.queue, prefill_seconds=timing.prefill)
                prefilled = Prefilled(computed_tokens=prompt.work, scores=prompt.scores, timing=timing)
                prefilled.last_state = prompt.state
                prefilled.first_kept, prefilled.kept_until = prompt.kept.start, prompt.kept.stop
                await context.write(PrefillReply(prefilled=prefilled))

    async def Embed(
        self, request: EmbedJobs, context: "grpc.aio.ServicerContext[EmbedJobs, JobEmbeddings]"
    ) -> JobEmbeddings:
        async with reporting(context):
            for job in request.jobs:
                check_member(self._member, job)
                self._engine.check(job, list(job.token_ids))
            sequences = [EmbeddingSequence(job) for job in request.jobs]
            with self._running([*sequences], "pool") as (_, news):
                async for _blocks in news:
                    pass
            return JobEmbeddings(embeddings=[sequence.take_embedding(self._engine.head) for sequence in sequences])

    @contextmanager
    def _running(self, sequences: list[Sequence], name: str) -> Iterator[tuple[Span, AsyncIterator[list[int]]]]:
        job = sequences[0].job if sequences else Job()
        self._calls.add(call := asyncio.Queue[_News]())
        self.thread.post(partial(self._add, sequences, call))
        try:
            with Span(name, job.traceparent, job.request_id) as span:
                yield span, self._follow(call, len(sequences))
        finally:
            self.thread.post(partial(self._remove, sequences, call))

    async def _follow(self, call: asyncio.Queue[_News], unfinished: int) -> AsyncIterator[list[int]]:
        """Gives a sequence's blocks whenever it moves on, and fetches the pixels that it waits for."""
        while unfinished:
            sequence, error, lacking, blocks, done = await call.get()
            if error is not None:
                raise error
            if lacking and sequence.images is not None:
                pixels = await fetch_pixels(self._channels, sequence.job.media_source, lacking)
                self.thread.post(partial(sequence.images.supply, pixels))
            unfinished -= done
            yield blocks

    # On the engine's thread:

    def _add(self, sequences: list[Sequence], call: asyncio.Queue[_News]) -> None:
        for sequence in sequences:
            self._owners[sequence] = call
            self._engine.add(sequence)

    def _remove(self, sequences: list[Sequence], call: asyncio.Queue[_News]) -> None:
        for sequence in sequences:
            self._owners.pop(sequence, None)
            self._requests.pop(sequence, None)
            self._engine.remove(sequence)
            if self._fetches is not None:
                self._fetches.forget(sequence)
        self._calls.remove(call)

    def _step(self) -> bool:
        for sequence in (admitted := self._engine.admit()):
            self._fetch_missing(sequence)
        fetched = self._fetches is not None and self._fetches.collect(self._fetched)
        ran, busy = self._engine.step()
        self._tell(ran)
        return busy or fetched or bool(admitted)

    def _fetched(self, sequence: Sequence, fetch: Fetch) -> None:
        self._fetch_missing(sequence)

    def _fetch_missing(self, sequence: Sequence) -> None:
        if self._fetches is not None and isinstance(sequence, PromptSequence):
            request = self._requests.get(sequence)
            self._fetches.seek(sequence, holder=request and PrefixHolder(request.holder, request.first_block))
        self._tell([sequence])

    def _tell(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            done = sequence.finished or not sequence.remaining
            if call := self._owners.pop(sequence, None) if done else self._owners.get(sequence):
                blocks = self._engine.kv.sendable(sequence, whole=done) if isinstance(self._engine, PagedEngine) else []
                if done and (request := self._requests.pop(sequence, None)):
                    assert isinstance(self._engine, PagedEngine) and isinstance(sequence, PromptSequence)
                    sequence.kept = self._engine.kv.choose_keeper(sequence, request.first_block, request.cache_lifetime)
                # Only after the last fetch is it known which images no cache covers.
                lacking = [] if done or sequence.receiving else sequence.lacking
                news = _News(sequence, sequence.error, lacking, blocks, done)
                self._loop.call_soon_threadsafe(call.put_nowait, news)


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
        exchange = None
        if isinstance(engine, PagedEngine):
            index = await stack.enter_async_context(open_index(settings, member, engine.kv))
            opening = open_exchange(settings, engine.kv, engine.fingerprint, channels, member.peer, index)
            exchange = await stack.enter_async_context(opening)
        service = PrefillService(settings, member, engine, channels, exchange)
        stack.push_async_callback(service.fetcher.close)
        stack.enter_context(service.thread)
        add = AdapterService(engine.adapters, service.thread.wake).beside(service.add_to)
        await run_service(settings, member, add, service.load)
