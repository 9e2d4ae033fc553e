"""The preprocessor's gRPC shell."""

import asyncio
import gc
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from google.protobuf.message import Message

from cleave.adapters.named import named_adapters
from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.service import new_member, run_service
from cleave.errors import Overloaded, PeerUnavailable
from cleave.heap import Garbage
from cleave.preprocessor.core import Preprocessor
from cleave.preprocessor.lanes import Lanes, request_lane, sized_lane
from cleave.preprocessor.preparation import PreparedJobs
from cleave.resources.memory import memory_limit
from cleave.rpc.status import Context, reporting
from cleave.settings import Settings
from cleave.telemetry.metrics import PREPARE_TIME
from cleave.telemetry.tracing import Span
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    Request,
    TokenizeResponse,
    TokenizerInfo,
    TokenizerInfoRequest,
)
from cleave.v1.preprocessor_pb2 import Pixels, PixelsRequest, Prepared, PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorServicer, add_PreprocessorServicer_to_server

# Enough for many lanes. They are made as they are needed.
_THREADS = 256
_TURN_SECONDS = 0.05  # after which a request of many prompts goes to the back of its lane
# The event loop waits this long for the GIL each time that it wakes beside a busy thread.
_SWITCH_SECONDS = 0.0005
_PIXELS_SHARE = 8  # held pixels take at most this fraction of the memory


class HeldPixels:
    """Pixels by digest, each kept while any call that prepared it is open."""

    def __init__(self, most_bytes: int) -> None:
        self.by_digest: dict[bytes, Pixels] = {}
        self._most_bytes = most_bytes
        # Callers are counted apart, or a refusal would tell one what another has sent.
        self._holders: defaultdict[str, Counter[bytes]] = defaultdict(Counter)
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def holding(self, caller: str, pixels: Mapping[bytes, Pixels]) -> Iterator[None]:
        """Past the budget, a caller is refused what is over its even share."""
        holders, own = self._holders[caller], self._bytes[caller]
        size = sum(math.prod(each.shape) for digest, each in pixels.items() if digest not in holders)
        over = self._bytes.total() + size > self._most_bytes
        if size and own and over and (own + size) * len(+self._bytes) > self._most_bytes:
            raise Overloaded("Too many images are waiting. Try again shortly.")
        self._bytes[caller] += size
        self.by_digest.update({digest: each for digest, each in pixels.items() if digest not in self.by_digest})
        holders.update(pixels.keys())
        try:
            yield
        finally:
            for digest, each in pixels.items():
                holders[digest] -= 1
                if not holders[digest]:
                    del holders[digest]
                    self._bytes[caller] -= math.prod(each.shape)
                    if not any(digest in others for others in self._holders.values()):
                        del self.by_digest[digest]


class Servicer(PreprocessorServicer):
    def __init__(self, preprocessor: Preprocessor, member: Member, threads: ThreadPoolExecutor) -> None:
        self.requests = 0
        self._preprocessor = preprocessor
        self._member = member
        self._lanes = Lanes(threads)
        self._garbage = Garbage()
        self._held = HeldPixels(memory_limit() // _PIXELS_SHARE)

    async def Prepare(self, request: PrepareRequest, context: Context) -> None:  # type: ignore[override]
        # Written, not yielded: a generator that is cancelled between two items would let go of the pixels late.
        async with self._call(request, context):
            began = time.monotonic()
            with Span("prepare", request.traceparent, request.request_id):
                preparation, prepared = await self._prepare(request)
            PREPARE_TIME.observe(time.monotonic() - began)
            for job in prepared.jobs:
                if job.media:
                    job.media_source.CopyFrom(self._member.peer)
            with self._held.holding(request.caller, preparation.pixels):
                await context.write(prepared)
                if preparation.pixels:
                    await asyncio.Event().wait()  # until the caller ends the call

    async def FetchPixels(self, request: PixelsRequest, context: Context) -> Pixels:
        async with self._call(request, context):
            if request.digest not in self._held.by_digest:
                raise PeerUnavailable("The preprocessor no longer holds the request's images.")
            return self._held.by_digest[request.digest]

    async def Tokenize(self, request: Request, context: Context) -> TokenizeResponse:
        async with self._call(request, context):
            lane = request_lane(_caller(context), request)
            return await self._lanes.run(lane, partial(self._preprocessor.tokenize, request))

    async def Detokenize(self, request: DetokenizeRequest, context: Context) -> DetokenizeResponse:
        async with self._call(request, context):
            lane = sized_lane(_caller(context), request.ByteSize())
            return await self._lanes.run(lane, partial(self._preprocessor.detokenize, request))

    async def GetTokenizerInfo(self, request: TokenizerInfoRequest, context: Context) -> TokenizerInfo:
        return self._preprocessor.tokenizer_info()

    @asynccontextmanager
    async def _call(self, request: Message, context: Context) -> AsyncIterator[None]:
        self.requests += 1
        try:
            async with reporting(context):
                yield
        except BaseException:
            self._garbage.add(request.ByteSize())
            raise
        finally:
            self.requests -= 1

    async def _prepare(self, request: PrepareRequest) -> tuple[PreparedJobs, Prepared]:
        lane, steps = request_lane(request.caller, request.request), self._preprocessor.preparing(request)
        count = len(request.request.prompts)

        def turn() -> tuple[PreparedJobs, Prepared] | None:
            deadline = time.monotonic() + _TURN_SECONDS
            while len((preparation := next(steps)).own) < count:
                if time.monotonic() > deadline:
                    return None
            return preparation, preparation.to_message()

        while (done := await self._lanes.run(lane, turn)) is None:
            pass
        return done


def _caller(context: Context) -> str:
    """For the calls that take a public message, which has no field for it."""
    return next((str(value) for key, value in context.invocation_metadata() or () if key == "caller"), "")


async def run(settings: Settings) -> None:
    checkpoint = open_checkpoint(settings, weights=False)
    preprocessor = Preprocessor(settings, checkpoint)
    gc.freeze()  # so that a collection is short
    sys.setswitchinterval(_SWITCH_SECONDS)
    member = new_member("preprocessor")
    member.model_key, member.fingerprint = checkpoint.key, preprocessor.fingerprint
    member.model_names.extend(settings.model_names)
    member.MergeFrom(Member(adapters=named_adapters(settings)))
    member.max_model_len = checkpoint.max_model_len
    member.embeds_only = not checkpoint.config.generates
    with ThreadPoolExecutor(_THREADS, "prepare") as threads:
        servicer = Servicer(preprocessor, member, threads)
        await run_service(
            settings,
            member,
            lambda server: add_PreprocessorServicer_to_server(servicer, server),
            lambda: Load(requests=servicer.requests),
        )
