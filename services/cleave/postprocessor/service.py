"""The postprocessor's gRPC shell: links from gateways on one side, links to decode workers on the other."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator

import grpc

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.service import new_member, run_service
from cleave.errors import CleaveError, PeerUnavailable
from cleave.postprocessor.backlog import Backlog
from cleave.postprocessor.core import Postprocessor
from cleave.postprocessor.stream import ReplyRules, ReplyStream
from cleave.rpc.channels import Channels
from cleave.rpc.streams import Streams
from cleave.settings import Settings
from cleave.telemetry.metrics import REPLIES
from cleave.telemetry.tracing import LinkSpans
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.decode_pb2 import DecodeOrders, DecodeStart, Output, Step
from cleave.v1.decode_pb2_grpc import DecodeStub
from cleave.v1.inference_pb2 import FinishReason
from cleave.v1.job_pb2 import Choice
from cleave.v1.postprocessor_pb2 import Replies, Reply, ReplyOrders, ReplyStart
from cleave.v1.postprocessor_pb2_grpc import PostprocessorServicer, add_PostprocessorServicer_to_server

log = logging.getLogger(__name__)

OutputStreams = Streams[DecodeStart, Step, Output]

# How long the backlog, or a long list of starts, may keep the event loop at a time.
_TURN_SECONDS = 0.002
_LONG_REPORT = 256  # tokens


class _Gateway:
    """One gateway's link: its open streams, and the replies that wait to go to it."""

    def __init__(self, core: Postprocessor, outputs: OutputStreams, member: Member) -> None:
        self._core = core
        self.outputs = outputs
        self.relays: dict[int, _Relay] = {}
        self.unsent = deque([Replies()])  # replies are added to the last
        self.sendable = asyncio.Event()
        self.backlog = Backlog()
        self.behind = asyncio.Event()
        self._member = member
        self._spans = LinkSpans("postprocess")

    async def follow(self, orders: AsyncIterator[ReplyOrders]) -> None:
        async for order in orders:
            turn = time.monotonic()
            for start in order.starts:
                if time.monotonic() - turn > _TURN_SECONDS:
                    await asyncio.sleep(0)
                    turn = time.monotonic()
                try:
                    self._start(start)
                except Exception as error:
                    failure = _expected(error, start.job.request_id)
                    for choice in start.choices:
                        self.fail(choice.stream, failure)
            for stream in order.cancels:
                self.end(stream, "cancelled")

    async def catch_up(self) -> None:
        while await self.behind.wait():
            while self.backlog:
                self.backlog.work(_TURN_SECONDS)
                await asyncio.sleep(0)
            self.behind.clear()

    def end(self, stream: int, outcome: str, *, cancel: bool = True) -> None:
        self._spans.end(stream, outcome)
        if relay := self.relays.pop(stream, None):
            self.backlog.drop(relay)
            self.outputs.close(relay.decode_stream, cancel=cancel)

    def fail(self, stream: int, error: CleaveError) -> None:
        self.end(stream, error.code)
        self.unsent[-1].replies.add(stream=stream, failure=error.to_failure())
        self.sendable.set()

    def _start(self, start: ReplyStart) -> None:
        self._spans.begin(start.job, start.choices)
        own_id = self._member.peer.id
        if self._member.draining or start.job.model_key != self._member.model_key:
            raise PeerUnavailable(f"{own_id} is draining or serves another model.", member=own_id)
        rules = self._core.rules(start.job)
        onward = DecodeStart(
            job=start.job, plan=rules.plan, prefill=start.prefill if start.HasField("prefill") else None
        )
        onward.job.sampling.ClearField("stop")  # decode reads no text
        onward.job.ClearField("prompt_text")
        for choice in start.choices:
            relay = self.relays[choice.stream] = _Relay(self, rules, choice)
            relay.decode_stream = self.outputs.open(start.decode, relay)
            onward.choices.add(stream=relay.decode_stream, index=choice.index, token_ids=choice.token_ids)
        self.outputs.start(start.decode, onward)


class _Relay:
    """One choice, between a decode worker and a gateway."""

    def __init__(self, gateway: _Gateway, rules: ReplyRules, choice: Choice) -> None:
        self.decode_stream = 0
        self._gateway = gateway
        self._stream = choice.stream
        # A long report is made in the message that it leaves in.
        self._first: Replies | None = Replies(replies=[Reply(stream=choice.stream)])
        self.request_id = rules.job.request_id
        self.reply = ReplyStream(rules, choice, self._first.replies[0].delta)

    def receive(self, item: Output) -> None:
        if item.HasField("failure"):
            self.fail(CleaveError.from_failure(item.failure))
            return
        self._gateway.backlog.add(self, item)
        if self.reply.behind:
            self._gateway.behind.set()

    def take(self, output: Output) -> None:
        try:
            delta = self.reply.feed(output)
        except Exception as error:
            self.crash(error)
            return
        gateway = self._gateway
        first, self._first = self._first, None
        if first is not None and len(delta.prompt.logprobs) > _LONG_REPORT:
            reply = first.replies[0]
            gateway.unsent += first, Replies()
        else:
            reply = gateway.unsent[-1].replies.add(stream=self._stream, delta=delta)
        if first is not None:
            reply.timing.CopyFrom(output.timing)
        gateway.sendable.set()
        if delta.finish_reason:
            reply.reasoning_forced = self.reply.reasoning_forced
            REPLIES.labels(FinishReason.Name(delta.finish_reason).lower()).inc()
            gateway.end(self._stream, "ok", cancel=not output.finish_reason)

    def crash(self, error: Exception) -> None:
        self.fail(_expected(error, self.request_id))

    def fail(self, error: CleaveError) -> None:
        self._gateway.fail(self._stream, error)


def _expected(error: Exception, request_id: str) -> CleaveError:
    """A bug met by one request fails that request, not the link that it shares."""
    if isinstance(error, CleaveError):
        return error
    log.error("Request %s failed", request_id, exc_info=error, extra={"request_id": request_id})
    return CleaveError("An internal error occurred in the postprocessor; see its log.")


class _ReplyServicer(PostprocessorServicer):
    def __init__(self, core: Postprocessor, outputs: OutputStreams, member: Member) -> None:
        self._core = core
        self._outputs = outputs
        self._member = member
        self._gateways: set[_Gateway] = set()

    def load(self) -> Load:
        unsent = sum(len(message.replies) for gateway in self._gateways for message in gateway.unsent)
        return Load(requests=unsent + sum(len(gateway.relays) for gateway in self._gateways))

    async def Link(  # type: ignore[override]  # the stubs do not know of context.write
        self, request_iterator: AsyncIterator[ReplyOrders], context: grpc.aio.ServicerContext[ReplyOrders, Replies]
    ) -> None:
        gateway = _Gateway(self._core, self._outputs, self._member)
        self._gateways.add(gateway)
        following = asyncio.create_task(gateway.follow(request_iterator))
        following.add_done_callback(lambda _: gateway.sendable.set())
        catching_up = asyncio.create_task(gateway.catch_up())
        try:
            while not following.done():
                await gateway.sendable.wait()
                gateway.sendable.clear()
                replies = gateway.unsent.popleft()
                if gateway.unsent:
                    gateway.sendable.set()
                else:
                    gateway.unsent.append(Replies())
                if replies.replies:
                    await context.write(replies)
        finally:
            following.cancel()
            catching_up.cancel()
            self._gateways.remove(gateway)
            for stream in list(gateway.relays):
                gateway.end(stream, "cancelled")


async def run(settings: Settings) -> None:
    checkpoint = open_checkpoint(settings, weights=False)
    member = new_member("postprocessor")
    member.model_key = checkpoint.key
    channels = Channels(settings)
    outputs: OutputStreams = Streams(
        channels, lambda channel: DecodeStub(channel).Link(), DecodeOrders, lambda step: step.outputs
    )
    servicer = _ReplyServicer(Postprocessor(settings, checkpoint), outputs, member)
    try:
        await run_service(
            settings, member, lambda server: add_PostprocessorServicer_to_server(servicer, server), servicer.load
        )
    finally:
        outputs.close_all()
        await channels.close()
