"""Carries typed requests through the cluster, for the HTTP and the gRPC API alike."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from random import Random, SystemRandom
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grpc

from cleave.cluster.admission import Admission
from cleave.cluster.service import new_member, wait_at_most
from cleave.cluster.ticket import Missing
from cleave.errors import CleaveError, DeadlineExceeded, ModelNotFound, Unavailable
from cleave.gateway.adapters import AdapterChanges
from cleave.gateway.call import Call
from cleave.gateway.deployments import Deployment, Deployments
from cleave.gateway.embedding import Embeddings
from cleave.gateway.generation import Generation, ReplyStreams
from cleave.gateway.history import History
from cleave.gateway.images import with_images
from cleave.gateway.pacing import give_way_on_loop
from cleave.gateway.preparation import Preparation
from cleave.gateway.recovery import Recovery
from cleave.gateway.timeline import Timeline
from cleave.protocol.replies.reports import Responses, in_portions
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.rpc.streams import Streams
from cleave.settings import Settings
from cleave.telemetry.metrics import REGISTRIES, OwnLoad
from cleave.v1 import inference_pb2 as api
from cleave.v1.cluster_pb2 import Member
from cleave.v1.postprocessor_pb2 import ReplyOrders
from cleave.v1.postprocessor_pb2_grpc import PostprocessorStub
from cleave.v1.preprocessor_pb2 import PrepareRequest
from cleave.v1.preprocessor_pb2_grpc import PreprocessorStub

if TYPE_CHECKING:
    from cleave.v1.preprocessor_pb2_grpc import PreprocessorAsyncStub

Result = TypeVar("Result")


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self.history = History()
        self.leaving = False  # load balancers are told so, while requests are still taken
        self._settings = settings
        self._seeds = SystemRandom() if settings.seed is None else Random(settings.seed)
        self._member = new_member("gateway")
        self._admission = Admission(settings, self._member)
        self._roster = self._admission.roster
        self._channels = Channels(settings)
        self._streams: ReplyStreams = Streams(
            self._channels, lambda channel: PostprocessorStub(channel).Link(), ReplyOrders, lambda step: step.replies
        )
        self.adapters = AdapterChanges(settings, self._admission, self._channels, self._member.peer.id)
        self._deployments = Deployments(settings, self._roster)
        self._deadlines: set[asyncio.Timeout] = set()
        self._grace_over = False
        self._idle = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._admission.__aenter__()
        await self.adapters.__aenter__()
        REGISTRIES["gateway"].register(OwnLoad(self._member))
        self._sampling = asyncio.create_task(self.history.keep(self._member, self._deployments))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._sampling.cancel()
        self._streams.close_all()
        await self.adapters.__aexit__()
        await self._channels.close()
        await self._admission.__aexit__()

    @property
    def requests(self) -> int:
        return self._member.load.requests

    def advertise(self, http_url: str, grpc_address: str) -> None:
        self._member.http_url, self._member.peer.address = http_url, grpc_address
        self._admission.announce()

    def ready(self, model: str | None = None) -> bool:
        """Whether a request for this model would be served, or else for any."""
        try:
            names = self._roster.names() if model is None else [self._roster.resolve(model)]
        except (Missing, ModelNotFound):
            return False
        return not self.leaving and any(map(self._roster.serves, names))

    async def await_turn(self) -> None:
        """Returns when this gateway may take the place of an earlier release's, which would serve meanwhile."""
        while "gateway" in (roles := await self._admission.earlier_roles()):
            if self.ready("") and all(map(self._roster.usable, roles - {"gateway"})):
                return
            await self._admission.change()

    def models(self) -> list[api.Model]:
        names = self._roster.names()
        return [
            api.Model(id=name, max_model_len=member.max_model_len, created=member.started)
            for name, member in names.items()
        ] + [
            api.Model(id=name, max_model_len=names[base].max_model_len, created=created, parent=base)
            for name, base, _, created in self._roster.adapters.all(names)
        ]

    def generates(self, model: api.Model) -> bool:
        return not self._roster.names()[model.parent or model.id].embeds_only

    async def members(self) -> list[Member]:
        others = [member for member in await self._admission.members() if member.peer.id != self._member.peer.id]
        for member in others:
            problem = self._roster.problem(member.peer.id)
            member.problem, member.limited = (problem.reason, problem.state == "limited") if problem else ("", False)
            member.model = self._roster.catalog.deployment_of(member.model_key) or member.deployment
        return sorted([self._member, *others], key=lambda member: (member.role, member.started, member.peer.id))

    async def drain(self) -> None:
        """Takes nothing new, waits out the grace period, and then ends what is left with an error."""
        self.leaving = self._member.draining = True
        self._admission.announce()
        self._idle.clear()
        await wait_at_most(self._idle, self._settings.grace_period if self.requests else 0)
        self._grace_over = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def generate(self, request: api.Request, call: Call, *, repeat_reports: bool = False) -> Responses:
        responses = in_portions(request, self._generate(request, call), repeat_reports=repeat_reports)
        return with_images(self._settings, responses) if self._settings.enable_mm_output else responses

    async def _generate(self, request: api.Request, call: Call) -> Responses:
        await give_way_on_loop(call.size)
        deployment = self._deployments.of(request.model)
        with self._begin(request, call, deployment, "generate") as (timeline, recovery, preparation):
            generation = Generation(preparation, recovery, self._admission, self._streams, timeline)
            work = asyncio.create_task(self._in_time(call, deployment, generation.run))
            work.add_done_callback(lambda _: generation.readable.set())
            try:
                while True:
                    if (response := generation.take()) is not None:
                        response.id = call.id
                        yield response
                    elif work.done():
                        work.result()
                        return
                    else:
                        await generation.readable.wait()
            finally:
                generation.end_attempt()
                if not work.cancel() and not work.cancelled():
                    work.exception()  # marks it as seen: the client has it, or has left

    async def embed(self, request: api.Request, call: Call) -> api.EmbedResponse:
        await give_way_on_loop(call.size)
        deployment = self._deployments.of(request.model)
        with self._begin(request, call, deployment, "embed") as (timeline, recovery, preparation):
            work = Embeddings(preparation, recovery, self._admission, self._channels, timeline)
            return await self._in_time(call, deployment, work.run)

    async def tokenize(self, request: api.Request, call: Call) -> api.TokenizeResponse:
        return await self._ask_preprocessor(call, request.model, lambda stub: partial(stub.Tokenize, request))

    async def detokenize(self, request: api.DetokenizeRequest, call: Call) -> api.DetokenizeResponse:
        return await self._ask_preprocessor(call, request.model, lambda stub: partial(stub.Detokenize, request))

    async def tokenizer_info(self, request: api.TokenizerInfoRequest, call: Call) -> api.TokenizerInfo:
        return await self._ask_preprocessor(call, request.model, lambda stub: partial(stub.GetTokenizerInfo, request))

    async def _ask_preprocessor(
        self, call: Call, model: str, ask: Callable[["PreprocessorAsyncStub"], Callable[..., Awaitable[Result]]]
    ) -> Result:
        async def attempt() -> Result:
            peer = self._roster.preprocessor(self._roster.resolve(model)).peer
            stub = PreprocessorStub(await self._channels.connected(peer))
            try:
                return await ask(stub)(metadata=[("caller", call.caller.name)])
            except grpc.aio.AioRpcError as error:
                raise from_rpc(error, peer) from error

        with self._enter(call, deployment := self._deployments.of(model)) as recovery:
            return await self._in_time(call, deployment, lambda: recovery.persist(attempt))

    @contextlib.contextmanager
    def _begin(
        self, request: api.Request, call: Call, deployment: Deployment, kind: str
    ) -> Iterator[tuple[Timeline, Recovery, Preparation]]:
        request.cache_salt = call.caller.salted(request.cache_salt)
        call.timeline = timeline = self.history.begin(call.id, kind, call.caller.name, deployment.traffic)
        with timeline, self._enter(call, deployment) as recovery:
            prepare = PrepareRequest(
                request_id=call.id, pooling=kind == "embed", traceparent=timeline.traceparent, caller=timeline.caller
            )
            prepare.request.CopyFrom(request)
            with Preparation(prepare, self._roster, self._channels, self._seeds) as preparation:
                yield timeline, recovery, preparation

    @contextlib.contextmanager
    def _enter(self, call: Call, deployment: Deployment) -> Iterator[Recovery]:
        if self._member.draining:
            raise Unavailable("The server is shutting down.")
        self._deployments.check_room(deployment, call.caller.name)
        self._member.load.requests += 1
        self._member.deployment_loads[deployment.name].requests += 1
        try:
            with Recovery(call.timeline, self._settings, self._admission, deployment.probation) as recovery:
                yield recovery
        finally:
            self._member.load.requests -= 1
            self._member.deployment_loads[deployment.name].requests -= 1
            if not self.requests:
                self._idle.set()

    async def _in_time(
        self, call: Call, deployment: Deployment, work: Callable[[], Coroutine[Any, Any, Result]]
    ) -> Result:
        try:
            async with asyncio.timeout(0 if self._grace_over else self._settings.request_timeout) as deadline:
                self._deadlines.add(deadline)
                try:
                    with deployment.working(call.caller.name):
                        return await work()
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            raise self._out_of_time() from None

    def _out_of_time(self) -> CleaveError:
        if self._grace_over:
            return Unavailable("The server shut down before the request was finished.")
        return DeadlineExceeded(f"The request took more than {self._settings.request_timeout:g} seconds.")
