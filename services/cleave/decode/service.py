"""The decode worker's gRPC shell: links on the event loop, streams on the engine's thread."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import grpc

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.index import PrefixIndex, open_index
from cleave.cluster.service import new_member, run_service
from cleave.engine.adapters.service import AdapterService
from cleave.engine.base import check_member
from cleave.engine.fetches import Fetches
from cleave.engine.loading import load_engine
from cleave.engine.paged import PagedEngine
from cleave.engine.streams import NO_PREFILL_FOR_IMAGES, DecodeStreams
from cleave.engine.thread import EngineThread
from cleave.errors import PeerUnavailable, StartupError
from cleave.kv.exchange import KVExchange, open_exchange
from cleave.kv.sources.fetcher import BlockFetcher
from cleave.rpc.channels import Channels
from cleave.settings import Settings
from cleave.telemetry.latency import Window, percentile
from cleave.telemetry.metrics import DECODE_ITL
from cleave.telemetry.tracing import LinkSpans
from cleave.v1.blocks_pb2_grpc import add_BlocksServicer_to_server
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.decode_pb2 import DecodeOrders, DecodeStart, Output, Step
from cleave.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server

_UNUSED_SECONDS = 1.0  # after its streams have moved, it stays until nobody has asked for blocks for so long


@dataclass
class _Link:
    id: int
    # Until its last output is written: when each stream last had one, or 0.
    streams: dict[int, float] = field(default_factory=dict)
    # The engine never waits for a reader. None: the orders have ended, and with them the link.
    steps: asyncio.Queue[Step | None] = field(default_factory=asyncio.Queue)
    spans: LinkSpans = field(default_factory=lambda: LinkSpans("decode"))

    def written(self, step: Step) -> None:
        now, streams = time.monotonic(), self.streams
        for output in step.outputs:
            if output.HasField("failure"):
                self.forget([output.stream], output.failure.kind)
            elif (last := streams.get(stream := output.stream)) is not None:
                streams[stream] = now
                if last:
                    DECODE_ITL.observe(now - last)
                if output.finish_reason:
                    self.forget([stream], "ok")

    def forget(self, streams: Iterable[int], outcome: str) -> None:
        for stream in streams:
            self.streams.pop(stream, None)
            self.spans.end(stream, outcome)


class DecodeService(DecodeServicer):
    def __init__(self, settings: Settings, member: Member, engine: PagedEngine, exchange: KVExchange) -> None:
        self.thread = EngineThread(self._step, settings.step_timeout)
        self.fetcher = BlockFetcher(exchange.sources, settings.block_size, self.thread.wake)
        self._loop = asyncio.get_running_loop()
        self._member = member
        self._engine = engine
        self._exchange = exchange
        self._fetches = Fetches(settings, engine, self.fetcher)
        self._streams = DecodeStreams(settings, engine, self._fetches, self.thread.wake)
        self._links: dict[int, _Link] = {}
        self._link_ids = count()
        self._itls = Window(DECODE_ITL)
        member.model_key, member.max_model_len = engine.checkpoint.key, engine.checkpoint.max_model_len
        member.fingerprint = engine.fingerprint + self._streams.sampler.fingerprint_suffix
        member.slots = settings.max_num_seqs

    def load(self) -> Load:
        load = self._engine.load()
        # A stream is on a link before the engine has it, and in the engine a moment after it is cancelled.
        load.requests = max(len(self._streams), sum(len(link.streams) for link in self._links.values()))
        load.blocks_sent = self._exchange.sender.blocks_sent
        self._fetches.add_to(load)
        load.itl_seconds = percentile(self._itls.recent(), 90)
        return load

    def add_to(self, server: grpc.aio.Server) -> None:
        add_DecodeServicer_to_server(self, server)
        add_BlocksServicer_to_server(self._exchange.lender, server)

    async def hand_over(self, index: PrefixIndex) -> None:
        """Ends a drain: hands back the streams that are left, and gives their KV to the workers that take them."""
        for link in self._links.values():
            self.thread.post(partial(self._obey, link.id, [], list(link.streams)))
        stopped = asyncio.Event()
        self.thread.post(partial(self._loop.call_soon_threadsafe, stopped.set))
        await stopped.wait()
        await index.publish()  # which now has the blocks that they end in
        me = self._member.peer.id
        failure = PeerUnavailable(f"{me} is draining.", member=me).to_failure()
        for link in self._links.values():
            link.steps.put_nowait(Step(outputs=[Output(stream=stream, failure=failure) for stream in link.streams]))
        await self._exchange.lender.wait_unused(_UNUSED_SECONDS)

    async def Link(  # type: ignore[override]  # the stubs do not know of context.write
        self, orders: AsyncIterator[DecodeOrders], context: "grpc.aio.ServicerContext[DecodeOrders, Step]"
    ) -> None:
        link = _Link(next(self._link_ids))
        self._links[link.id] = link
        reading = asyncio.create_task(self._read(link, orders))
        reading.add_done_callback(lambda _: link.steps.put_nowait(None))
        try:
            while (step := await link.steps.get()) is not None:
                await context.write(step)
                link.written(step)
            await reading
        finally:
            reading.cancel()
            del self._links[link.id]
            self.thread.post(partial(self._obey, link.id, [], list(link.streams)))
            link.forget(list(link.streams), "cancelled")

    async def _read(self, link: _Link, orders: AsyncIterator[DecodeOrders]) -> None:
        async for order in orders:
            starts, refusals = [], []
            for start in order.starts:
                link.streams.update((choice.stream, 0.0) for choice in start.choices)
                link.spans.begin(start.job, start.choices)
                try:
                    check_member(self._member, start.job)
                    if start.job.media and not start.HasField("prefill"):
                        raise PeerUnavailable(NO_PREFILL_FOR_IMAGES)
                    starts.append(start)
                except PeerUnavailable as error:
                    refusals += [Output(stream=choice.stream, failure=error.to_failure()) for choice in start.choices]
            if refusals:
                link.steps.put_nowait(Step(outputs=refusals))
            link.forget(order.cancels, "cancelled")
            self.thread.post(partial(self._obey, link.id, starts, list(order.cancels)))

    def _deliver(self, outputs: Mapping[int, list[Output]]) -> None:
        for link_id, some in outputs.items():
            if link := self._links.get(link_id):
                link.steps.put_nowait(Step(outputs=some))

    # On the engine's thread:

    def _obey(self, link_id: int, starts: list[DecodeStart], cancels: list[int]) -> None:
        for stream in cancels:  # first, as the starts may be taking their slots
            self._streams.cancel(link_id, stream)
        for start in starts:
            self._streams.start(link_id, start)
        for stream in cancels:
            self._streams.cancel(link_id, stream)

    def _step(self) -> bool:
        busy = self._streams.step()
        if self._streams.has_outputs:
            self._loop.call_soon_threadsafe(self._deliver, self._streams.take_outputs())
        return busy


async def run(settings: Settings) -> None:
    checkpoint = open_checkpoint(settings, weights=True)
    engine = load_engine(settings, checkpoint, "decode") if checkpoint.config.generates else None
    if not isinstance(engine, PagedEngine):
        raise StartupError(f"{settings.model} only gives embeddings, which prefill workers serve alone.")
    member = new_member("decode")
    async with AsyncExitStack() as stack:
        stack.callback(engine.close)
        channels = Channels(settings)
        stack.push_async_callback(channels.close)
        index = await stack.enter_async_context(open_index(settings, member, engine.kv))
        opening = open_exchange(settings, engine.kv, engine.fingerprint, channels, member.peer, index)
        exchange = await stack.enter_async_context(opening)
        service = DecodeService(settings, member, engine, exchange)
        stack.push_async_callback(service.fetcher.close)
        gc.freeze()  # a full collection of all that was imported would be a gap in every stream
        stack.enter_context(service.thread)
        add = AdapterService(engine.adapters, service.thread.wake).beside(service.add_to)
        await run_service(settings, member, add, service.load, hand_over=partial(service.hand_over, index))
