"""One embedding request, placed a few inputs at a time."""

import asyncio
import heapq

import grpc

from cleave.cluster.admission import Admission
from cleave.cluster.ticket import Need, Ticket
from cleave.gateway.preparation import Preparation
from cleave.gateway.recovery import Recovery
from cleave.gateway.timeline import Timeline
from cleave.gateway.work import Work
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.v1.inference_pb2 import Embedding, EmbedResponse
from cleave.v1.prefill_pb2 import EmbedJobs
from cleave.v1.prefill_pb2_grpc import PrefillStub

# A call's inputs: enough that calling costs little beside computing, and few enough that little is lost with one.
_CALL_INPUTS = 16
_CALL_TOKENS = 1024


class Embeddings(Work):
    def __init__(
        self, preparation: Preparation, recovery: Recovery, admission: Admission, channels: Channels, timeline: Timeline
    ) -> None:
        super().__init__(preparation, recovery, admission, timeline)
        self._channels = channels
        self._response = EmbedResponse()
        self._done: set[int] = set()
        self._line: list[int] = []  # a heap of the inputs to place
        self._asked: list[int] = []  # those that the waiting ticket is for
        self._calls: dict[Ticket, tuple[list[int], asyncio.Task[None]]] = {}

    async def run(self) -> EmbedResponse:
        await self._prepare()
        response = self._response
        response.embeddings.extend(Embedding() for _ in self._preparation.jobs)
        await self._recovery.persist(self._attempt)
        response.id, response.model = self._timeline.id, self._preparation.model
        response.system_fingerprint, response.usage.prompt_tokens = self.system_fingerprint, self._preparation.tokens
        return response

    def wanted(self) -> Need | None:
        jobs, lengths = self._preparation.jobs, list[int]()
        while self._line and len(lengths) < _CALL_INPUTS and sum(lengths) < _CALL_TOKENS:
            self._asked.append(heapq.heappop(self._line))
            lengths.append(len(jobs[self._asked[-1]].token_ids))
        if not lengths:
            return None
        return Need(
            "prefill",
            self._preparation.preparer.model_key,
            tokens=sum(lengths),
            length=max(lengths),
            slots=len(lengths),
            more=bool(self._line),
            fingerprint=self.fingerprint,
        )

    def preempted(self, ticket: Ticket) -> None:
        """A call cannot be cut down, so all of it goes back in line."""
        inputs, call = self._calls.pop(ticket)
        call.cancel()
        self._put_back(inputs)
        self._account.keep(ticket, 0)
        self._timeline.preempted(waits=not self._calls)

    def _line_up(self) -> None:
        self._line = [index for index in range(len(self._preparation.jobs)) if index not in self._done]
        self._asked = []

    def _start(self, ticket: Ticket) -> None:
        inputs, left, self._asked = self._asked[: ticket.slots], self._asked[ticket.slots :], []
        self._put_back(left)
        self._calls[ticket] = inputs, asyncio.create_task(self._pool(ticket, inputs))

    def _stop(self) -> None:
        while self._calls:
            _, (_, call) = self._calls.popitem()
            call.cancel()

    def _put_back(self, inputs: list[int]) -> None:
        for index in inputs:
            heapq.heappush(self._line, index)

    async def _pool(self, ticket: Ticket, inputs: list[int]) -> None:
        peer, request = ticket.placement.worker.peer, EmbedJobs(jobs=map(self._preparation.job, inputs))
        for job in request.jobs:
            job.traceparent = self._timeline.attempt_traceparent
        try:
            pooled = await PrefillStub(await self._channels.connected(peer)).Embed(request)
            for index, embedding in zip(inputs, pooled.embeddings, strict=True):
                self._response.embeddings[index].CopyFrom(embedding)
        except Exception as error:  # nobody awaits this task
            self.fail(from_rpc(error, peer) if isinstance(error, grpc.aio.AioRpcError) else error)
            return
        del self._calls[ticket]
        self._done.update(inputs)
        self._begun = True
        self._worked(ticket.placement)
        self._recovery.progressed()
        tokens = sum(len(job.token_ids) for job in request.jobs)
        self._timeline.count_prompt(tokens)
        self._claim.count(prompt_tokens=tokens)
        self._account.keep(ticket, 0)
        if len(self._done) == len(self._preparation.jobs):
            self.end_attempt()
