"""One generation request, from its jobs to its last token, placed prompt by prompt."""

import asyncio
import heapq
import time
from array import array
from dataclasses import dataclass, field

from cleave.cluster.admission import Admission
from cleave.cluster.ticket import Need, Ticket
from cleave.errors import CleaveError, DeadlineExceeded
from cleave.gateway.preparation import Preparation
from cleave.gateway.recovery import Recovery
from cleave.gateway.timeline import Timeline
from cleave.gateway.work import Work
from cleave.rpc.streams import Streams
from cleave.v1.inference_pb2 import GenerateResponse, Usage
from cleave.v1.job_pb2 import Choice
from cleave.v1.postprocessor_pb2 import Replies, Reply, ReplyStart

ReplyStreams = Streams[ReplyStart, Replies, Reply]

# Deltas that a client may leave unread. Past that its work stops and its slots are freed, until it has caught up.
MAX_BACKLOG = 4096
_LOGPROBS_PER_DELTA = 8  # a prompt's report counts by its length
_LONGEST_STALL = 300  # seconds
# After this many, decode computes a text prompt itself: the fault may lie between the workers, as in a closed port.
_FAILED_KV_TRANSFERS = 2


class _ChoiceProgress:
    """All that a choice needs to carry on elsewhere: its token ids. Output is a function of those."""

    def __init__(self, generation: "Generation", prompt: int, index: int) -> None:
        self.prompt = prompt
        self.index = index
        self.token_ids = array("i")
        self.finished = False
        self.run: _Run | None = None
        self.stream = 0
        self.heard = 0.0  # when its last delta came
        self._generation = generation

    def receive(self, item: Reply) -> None:
        if item.HasField("failure"):
            self.fail(CleaveError.from_failure(item.failure))
        else:
            self._generation.add(self, item)

    def fail(self, error: CleaveError) -> None:
        self._generation.fail(error)


@dataclass(eq=False)
class _Run:
    """Choices of one prompt, in the slots of one ticket."""

    ticket: Ticket
    choices: list[_ChoiceProgress]
    placed: float = field(default_factory=time.monotonic)
    flowing: bool = False


class Generation(Work):
    """`run` fills a buffer from its own task, so a client that reads slowly never holds up a link."""

    def __init__(
        self,
        preparation: Preparation,
        recovery: Recovery,
        admission: Admission,
        streams: ReplyStreams,
        timeline: Timeline,
    ) -> None:
        super().__init__(preparation, recovery, admission, timeline)
        self.readable = asyncio.Event()
        self._streams = streams
        self._choices: list[list[_ChoiceProgress]] = []  # by prompt
        self._unfinished = 0
        self._line: list[int] = []  # a heap of the prompts that may have choices to place
        self._runs: dict[Ticket, _Run] = {}
        self._failed_kv_transfers = 0
        self._usage = Usage()
        self._unread = GenerateResponse()
        self._backlog = 0
        self._caught_up = asyncio.Event()

    async def run(self) -> None:
        await self._prepare()
        prompts, n = len(self._preparation.jobs), self._preparation.n
        self._choices = [[_ChoiceProgress(self, prompt, index) for index in range(n)] for prompt in range(prompts)]
        self._unfinished = prompts * n
        while self._unfinished:
            await self._wait_for_reader()
            await self._recovery.persist(self._attempt)

    def take(self) -> GenerateResponse | None:
        """All that has come since the last call."""
        self.readable.clear()
        if not self._backlog:
            return None
        response, self._unread, self._backlog = self._unread, GenerateResponse(), 0
        response.model, response.system_fingerprint = self._preparation.model, self.system_fingerprint
        self._caught_up.set()
        if not self._unfinished:
            self._usage.prompt_tokens = self._preparation.tokens
            self._usage.completion_tokens = sum(len(choice.token_ids) for some in self._choices for choice in some)
            response.usage.CopyFrom(self._usage)
            self._timeline.complete = True
        return response

    def add(self, choice: _ChoiceProgress, reply: Reply) -> None:
        delta, now, timeline, run = reply.delta, time.monotonic(), self._timeline, choice.run
        assert run is not None
        if not run.flowing:
            run.flowing = self._begun = True
            timeline.flowing(run.ticket.placement, now - run.placed, reply.timing)
            self._worked(run.ticket.placement)
        if choice.heard:
            timeline.traffic.itl.observe(now - choice.heard)
            if not choice.token_ids:  # an attempt that died with its first tokens held back has reported the prompt
                delta.ClearField("prompt")
        elif choice.index == 0:
            self._prompt_computed(choice.prompt, delta.prompt.cached_tokens)
        choice.heard = now
        choice.token_ids.extend(token_ids := delta.token_ids)
        timeline.generated_tokens += len(token_ids)
        timeline.traffic.generated_tokens += len(token_ids)
        self._claim.count(generated_tokens=len(token_ids))
        self._unread.deltas.append(delta)
        self._backlog += 1 + (len(delta.prompt.logprobs) // _LOGPROBS_PER_DELTA if delta.HasField("prompt") else 0)
        self._recovery.progressed()
        self.readable.set()
        if delta.finish_reason:
            choice.finished = True
            self._unfinished -= 1
            self._usage.reasoning_tokens += delta.reasoning_tokens
            timeline.count_reasoning(delta.reasoning_tokens, forced=reply.reasoning_forced)
            self._close(choice, cancel=False)
            self._account.keep(run.ticket, len(run.choices))
        if not self._unfinished or self._backlog >= MAX_BACKLOG:
            self.end_attempt()

    def wanted(self) -> Need | None:
        while self._line and not self._unplaced(self._line[0]):
            heapq.heappop(self._line)
        if not self._line:
            return None
        prompt = self._line[0]
        choices, job = self._unplaced(prompt), self._preparation.jobs[prompt]
        return Need(
            self._preparation.workers,
            self._preparation.preparer.model_key,
            tokens=len(job.token_ids) + max(len(choice.token_ids) for choice in choices),
            length=len(job.token_ids) + job.sampling.max_tokens,
            slots=len(choices),
            first=prompt,
            more=len(self._line) > 1,
            block_hashes=job.block_hashes,
            fingerprint=self.fingerprint,
        )

    def preempted(self, ticket: Ticket) -> None:
        for choice in self._runs[ticket].choices[ticket.slots :]:
            self._close(choice, cancel=True)
        heapq.heappush(self._line, ticket.need.first)
        self._timeline.preempted(waits=not self._runs)

    def fail(self, error: Exception) -> None:
        prefills = {ticket.placement.prefill.peer.id for ticket in self._runs if ticket.placement.prefill}
        self._failed_kv_transfers += isinstance(error, CleaveError) and error.member in prefills
        super().fail(error)

    def _line_up(self) -> None:
        self._line = [prompt for prompt in range(len(self._choices)) if self._unplaced(prompt)]

    def _unplaced(self, prompt: int) -> list[_ChoiceProgress]:
        """While the first choice waits for its prompt, the others wait for it: they then find the prompt cached."""
        choices = self._choices[prompt]
        if choices[0].run is not None and not choices[0].heard:
            return []
        return [choice for choice in choices if choice.run is None and not choice.finished]

    def _start(self, ticket: Ticket) -> None:
        placement = ticket.placement
        postprocessor, decode, prefill = placement.postprocessor, placement.worker, placement.prefill
        assert postprocessor is not None
        if self._failed_kv_transfers >= _FAILED_KV_TRANSFERS and not self._preparation.has_media:
            prefill = None
        start = ReplyStart(job=self._preparation.job(ticket.need.first), decode=decode.peer)
        start.job.traceparent = self._timeline.attempt_traceparent
        if prefill is not None:
            start.prefill.CopyFrom(prefill.peer)
        run = self._runs[ticket] = _Run(ticket, self._unplaced(ticket.need.first)[: ticket.slots])
        for choice in run.choices:
            choice.run, choice.stream = run, self._streams.open(postprocessor.peer, choice)
            start.choices.append(Choice(stream=choice.stream, index=choice.index, token_ids=choice.token_ids))
        self._streams.start(postprocessor.peer, start)

    def _stop(self) -> None:
        for choice in [choice for run in self._runs.values() for choice in run.choices]:
            self._close(choice, cancel=True)

    def _close(self, choice: _ChoiceProgress, *, cancel: bool) -> None:
        run, choice.run = choice.run, None
        assert run is not None
        self._streams.close(choice.stream, cancel=cancel)
        run.choices.remove(choice)
        if not run.choices:
            del self._runs[run.ticket]

    def _prompt_computed(self, prompt: int, cached: int) -> None:
        length = len(self._preparation.jobs[prompt].token_ids)
        self._usage.cached_tokens += cached
        self._timeline.count_prompt(length, cached)
        self._claim.count(prompt_tokens=length - cached)
        if any(choice.run is None for choice in self._choices[prompt]):
            heapq.heappush(self._line, prompt)
            self._account.ask(self._claim)

    async def _wait_for_reader(self) -> None:
        if self._backlog >= MAX_BACKLOG:
            self._caught_up.clear()
            try:
                async with asyncio.timeout(_LONGEST_STALL):
                    await self._caught_up.wait()
            except TimeoutError:
                raise DeadlineExceeded(f"The client read nothing for {_LONGEST_STALL} seconds.") from None
