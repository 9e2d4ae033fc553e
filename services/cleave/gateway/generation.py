"""One generation request, from its jobs to its last token, over as many attempts as it takes."""

import asyncio
import time
from array import array

from cleave.errors import CleaveError, DeadlineExceeded
from cleave.gateway.preparation import Preparation
from cleave.gateway.recovery import Missing, Recovery
from cleave.gateway.timeline import Timeline
from cleave.rpc.streams import Streams
from cleave.scheduler.admission import Scheduler
from cleave.scheduler.ticket import Placement, Ticket
from cleave.telemetry.metrics import GENERATED_TOKENS, TOKEN_GAP
from cleave.v1.inference_pb2 import GenerateResponse, Usage
from cleave.v1.job_pb2 import Choice
from cleave.v1.postprocessor_pb2 import Replies, Reply, ReplyStart

ReplyStreams = Streams[ReplyStart, Replies, Reply]

# Deltas that a client may leave unread. Past that its work stops and its slot is freed, until it has caught up.
MAX_BACKLOG = 4096
_LONGEST_STALL = 300  # seconds
# After this many, decode computes a text prompt itself: the fault may lie between the workers, as in a closed port.
_FAILED_HAND_OFFS = 2


class _Progress:
    """All that a choice needs to carry on elsewhere: its token ids. Output is a function of those."""

    def __init__(self, generation: "Generation", prompt: int, index: int) -> None:
        self.prompt = prompt
        self.index = index
        self.token_ids = array("i")
        self.finished = False
        self.stream = 0
        self.heard = 0.0  # when its last delta came
        self._generation = generation

    def receive(self, item: Reply) -> None:
        if item.HasField("failure"):
            self.fail(CleaveError.from_failure(item.failure))
        else:
            self._generation.add(self, item)

    def fail(self, error: CleaveError) -> None:
        self._generation.end_attempt(error)


class Generation:
    """`run` fills a buffer from its own task, so a client that reads slowly never holds up a link."""

    def __init__(
        self,
        preparation: Preparation,
        recovery: Recovery,
        scheduler: Scheduler,
        streams: ReplyStreams,
        timeline: Timeline,
    ) -> None:
        self.readable = asyncio.Event()
        self._preparation = preparation
        self._recovery = recovery
        self._scheduler = scheduler
        self._streams = streams
        self._timeline = timeline
        self._flowing = False  # this attempt has given a token
        self._choices: list[_Progress] = []
        self._unfinished = 0
        self._fingerprint = ""  # set by the first token: only equal workers can carry on from it
        self._placed_on = ""
        self._failed_hand_offs = 0
        self._usage = Usage()
        self._unread = GenerateResponse()
        self._backlog = 0
        self._caught_up = asyncio.Event()
        self._attempt_over = asyncio.Event()
        self._error: CleaveError | None = None

    async def run(self) -> None:
        await self._recovery.persist(self._preparation.ensure)
        self._recovery.progressed()
        self._timeline.prepared()
        jobs = self._preparation.jobs
        self._choices = [_Progress(self, job.prompt_index, index) for job in jobs for index in range(job.sampling.n)]
        self._unfinished, priority = len(self._choices), jobs[0].priority
        while self._unfinished:
            await self._wait_for_reader()
            with self._scheduler.ticket(self._unfinished, priority, refusable=not self._fingerprint) as ticket:
                await self._recovery.persist(lambda: self._attempt(ticket))

    def take(self) -> GenerateResponse | None:
        """All that has come since the last call."""
        self.readable.clear()
        if not self._backlog:
            return None
        response, self._unread, self._backlog = self._unread, GenerateResponse(), 0
        self._caught_up.set()
        if not self._unfinished:
            self._usage.prompt_tokens = self._preparation.need().tokens
            self._usage.completion_tokens = sum(len(choice.token_ids) for choice in self._choices)
            response.usage.CopyFrom(self._usage)
            self._timeline.complete = True
        return response

    def add(self, choice: _Progress, reply: Reply) -> None:
        delta, now, timeline = reply.delta, time.monotonic(), self._timeline
        if not self._flowing:
            self._flowing = True
            timeline.flowing(reply.timing)
        if choice.heard:
            TOKEN_GAP.observe(now - choice.heard)
            if not choice.token_ids:  # an attempt that died with its first tokens held back has reported the prompt
                delta.ClearField("prompt")
        elif choice.index == 0:
            self._usage.cached_tokens += delta.prompt.cached_tokens
            timeline.count_prompt(len(self._preparation.jobs[choice.prompt].token_ids), delta.prompt.cached_tokens)
        choice.heard = now
        choice.token_ids.extend(token_ids := delta.token_ids)
        timeline.generated_tokens += len(token_ids)
        GENERATED_TOKENS.count += len(token_ids)
        self._unread.deltas.append(delta)
        self._backlog += 1
        self._fingerprint = self._placed_on
        self._recovery.progressed()
        self.readable.set()
        if delta.finish_reason:
            choice.finished = True
            self._unfinished -= 1
            self._usage.reasoning_tokens += delta.reasoning_tokens
            timeline.count_thought(delta.reasoning_tokens, forced=reply.thought_forced)
            self._streams.close(choice.stream, cancel=False)
        if not self._unfinished or self._backlog >= MAX_BACKLOG:
            self.end_attempt()

    def end_attempt(self, error: CleaveError | None = None) -> None:
        for choice in self._choices:
            self._streams.close(choice.stream, cancel=True)
        self._error = error
        self._attempt_over.set()

    async def _wait_for_reader(self) -> None:
        if self._backlog >= MAX_BACKLOG:
            self._caught_up.clear()
            try:
                async with asyncio.timeout(_LONGEST_STALL):
                    await self._caught_up.wait()
            except TimeoutError:
                raise DeadlineExceeded(f"The client read nothing for {_LONGEST_STALL} seconds.") from None

    async def _attempt(self, ticket: Ticket) -> None:
        await self._preparation.ensure(begun=bool(self._fingerprint))
        with self._timeline.queueing():
            placement = await self._scheduler.place(ticket, self._preparation.need(self._fingerprint))
        if placement is None:
            raise Missing(self._what_is_missing())
        if self._failed_hand_offs >= _FAILED_HAND_OFFS and not self._preparation.has_media:
            placement = Placement(placement.postprocessor, placement.decode)
        self._attempt_over.clear()
        self._flowing = False
        try:
            with self._timeline.attempt(placement, self._preparation.jobs):
                self._start(placement)
                await self._attempt_over.wait()
                if self._error is not None:
                    if placement.prefill is not None and self._error.member == placement.prefill.peer.id:
                        self._failed_hand_offs += 1
                    raise self._error
        finally:
            self.end_attempt()

    def _start(self, placement: Placement) -> None:
        postprocessor, decode, prefill = placement.postprocessor, placement.decode, placement.prefill
        assert postprocessor is not None and decode is not None
        self._placed_on = decode.fingerprint
        starts: dict[int, ReplyStart] = {}
        for choice in self._choices:
            if not choice.finished:
                if (prompt := choice.prompt) not in starts:
                    job = self._preparation.jobs[prompt]
                    starts[prompt] = ReplyStart(job=job, decode=decode.peer, prefill=prefill and prefill.peer)
                choice.stream = self._streams.open(postprocessor.peer, choice)
                starts[prompt].choices.append(
                    Choice(stream=choice.stream, index=choice.index, token_ids=choice.token_ids)
                )
        for start in starts.values():
            self._streams.start(postprocessor.peer, start)

    def _what_is_missing(self) -> str:
        roster, model = self._scheduler.roster, self._preparation.jobs[0].model_key
        if not roster.usable("postprocessor", model):
            return "postprocessor for this model"
        if not roster.usable("decode", model):
            return "decode worker for this model"
        if not roster.usable("decode", model, self._fingerprint):
            return "decode worker with the fingerprint that this reply began on"
        return "prefill worker, which pictures need,"
