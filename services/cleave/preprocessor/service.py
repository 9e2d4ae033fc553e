"""The preprocessor's gRPC shell."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import grpc

from cleave.checkpoint.memory import memory_limit
from cleave.checkpoint.source import open_checkpoint
from cleave.errors import Overloaded, PeerUnavailable
from cleave.preprocessor.core import Preprocessor
from cleave.rpc.status import reporting
from cleave.scheduler.service import new_member, run_service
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

# Many more than cores, so that long prompts, large schemas and slow downloads leave threads for the others.
_THREADS = 32
_PIXELS_SHARE = 8  # held pixels take at most this fraction of the memory

Context = grpc.aio.ServicerContext[Any, Any]
Given = TypeVar("Given")
Result = TypeVar("Result")


class HeldPixels:
    """Pixels by digest, each kept while any call that prepared it is open."""

    def __init__(self, most_bytes: int) -> None:
        self.by_digest: dict[bytes, Pixels] = {}
        self._room = most_bytes
        self._holders: Counter[bytes] = Counter()

    @contextmanager
    def holding(self, pixels: Mapping[bytes, Pixels]) -> Iterator[None]:
        new = {digest: each for digest, each in pixels.items() if digest not in self.by_digest}
        size = sum(math.prod(each.shape) for each in new.values())
        if size > max(self._room, 0) and self.by_digest:
            raise Overloaded("Too many pictures are waiting. Try again shortly.")
        self._room -= size
        self.by_digest.update(new)
        self._holders.update(pixels.keys())
        try:
            yield
        finally:
            for digest in pixels:
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest]
                    self._room += math.prod(self.by_digest.pop(digest).shape)


class Servicer(PreprocessorServicer):
    def __init__(self, preprocessor: Preprocessor, member: Member, threads: ThreadPoolExecutor) -> None:
        self.requests = 0
        self._preprocessor = preprocessor
        self._member = member
        self._threads = threads
        self._held = HeldPixels(memory_limit() // _PIXELS_SHARE)

    async def Prepare(self, request: PrepareRequest, context: Context) -> None:  # type: ignore[override]
        # Written, not yielded: a generator that is cancelled between two items would let go of the pixels late.
        async with self._call(context):
            began = time.monotonic()
            with Span("prepare", request.traceparent, request.request_id):
                preparation = await self._work(self._preprocessor.prepare, request)
            PREPARE_TIME.observe(time.monotonic() - began)
            for job in preparation.jobs:
                if job.media:
                    job.media_source.CopyFrom(self._member.peer)
            with self._held.holding(preparation.pixels):
                await context.write(Prepared(jobs=preparation.jobs))
                if preparation.pixels:
                    await asyncio.Event().wait()  # until the caller ends the call

    async def FetchPixels(self, request: PixelsRequest, context: Context) -> Pixels:
        async with self._call(context):
            if request.digest not in self._held.by_digest:
                raise PeerUnavailable("The preprocessor no longer holds the request's pictures.")
            return self._held.by_digest[request.digest]

    async def Tokenize(self, request: Request, context: Context) -> TokenizeResponse:
        async with self._call(context):
            return await self._work(self._preprocessor.tokenize, request)

    async def Detokenize(self, request: DetokenizeRequest, context: Context) -> DetokenizeResponse:
        async with self._call(context):
            return await self._work(self._preprocessor.detokenize, request)

    async def GetTokenizerInfo(self, request: TokenizerInfoRequest, context: Context) -> TokenizerInfo:
        return self._preprocessor.tokenizer_info()

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[None]:
        self.requests += 1
        try:
            async with reporting(context):
                yield
        finally:
            self.requests -= 1

    async def _work(self, function: Callable[[Given], Result], given: Given) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, given)


async def run(settings: Settings) -> None:
    checkpoint = open_checkpoint(settings, weights=False)
    preprocessor = Preprocessor(settings, checkpoint)
    member = new_member("preprocessor")
    member.model_key = checkpoint.key
    member.model_names.extend(settings.model_names)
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
