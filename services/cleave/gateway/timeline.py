"""One request's way through the cluster, from which its metrics, its spans and the facts for the log come."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from cleave.cluster.ticket import Placement
from cleave.errors import PeerUnavailable
from cleave.settings import WORKERS
from cleave.telemetry.tracing import CALLER, Span, outcome_of
from cleave.telemetry.traffic import Traffic
from cleave.v1.job_pb2 import Timing

log = logging.getLogger(__name__)

_MOST_PHASES = 64  # a client that keeps falling behind is placed again without end


@dataclass
class Phase:
    """Times are seconds since the request's arrival."""

    name: str
    start: float
    end: float | None = None
    member: str = ""


class Timeline:
    """Holds no text of the request or its reply."""

    def __init__(self, request_id: str, kind: str, caller: str, traffic: Traffic) -> None:
        self.traffic = traffic
        self.id = request_id
        self.kind = kind
        self.caller = caller
        self.model = ""
        self.workers: list[str] = []  # the ids of all that worked on it
        self.stages: dict[str, float] = {}  # seconds: those up to the first token, and then "decode"
        self.arrived = time.time()
        self.phases = [Phase("prepare", 0.0)]
        self.outcome = ""
        self.ttft: float | None = None
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.resumes = self.forced_thoughts = 0
        self.complete = False  # all of the reply is out, so a client that leaves now has not cancelled it
        self._began = time.monotonic()
        self._ended: float | None = None
        self._span = Span(kind, CALLER.get(), request_id, root=True)
        self._prepared = 0.0
        self._waiting: Span | None = None
        self._attempt: Span | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ended = self.phases[-1].end = self.seconds
        self.outcome = "ok" if self.complete else outcome_of(error)
        self.traffic.requests(self.kind, self.outcome).inc()
        if self.outcome == "ok":
            self.traffic.request_time.observe(self.seconds)
        self._span.note(**self._counts())
        self._span.end(self.outcome)
        if self.ttft is not None:
            self.stages["decode"] = self.seconds - self.ttft
        elif self.stages:
            self.stages["prefill"] = self.seconds - sum(self.stages.values())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began if self._ended is None else self._ended

    @property
    def traceparent(self) -> str:
        return self._span.traceparent

    def facts(self) -> dict[str, object]:
        return {
            "request_id": self.id,
            "trace_id": self._span.trace_id,
            "kind": self.kind,
            "model": self.model,
            "caller": self.caller,
            "workers": self.workers,
            "stages": self.stages,
            "outcome": self.outcome,
            "seconds": self.seconds,
            "first_token_seconds": self.ttft,
            **self._counts(),
        }

    def prepared(self) -> None:
        self._prepared = self.seconds

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Begins with a wait for slots."""
        self._wait()
        outcome = "ok"
        try:
            yield
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            self._end_wait(outcome)
            if (span := self._attempt) is not None:
                span.end(outcome)
            self._attempt = None

    @property
    def attempt_traceparent(self) -> str:
        return self._attempt.traceparent if self._attempt else ""

    def placed(self, placement: Placement) -> None:
        """A request with many prompts is placed many times. Its phases follow the placement that ends a wait."""
        members = {role: member.peer.id for role, member in vars(placement).items() if member}
        self.workers += [members[role] for role in WORKERS if role in members and members[role] not in self.workers]
        if self._attempt is None:
            self._attempt = Span("resume" if self.resumes else "attempt", self.traceparent, self.id)
            self._attempt.note(replayed_tokens=self.generated_tokens, **members)
        if self._waiting is not None:
            self._end_wait("ok")
            self._phase("prefill", self.seconds, members.get("prefill") or members["decode"])
            self.stages = self.stages or {"prepare": self._prepared, "queue": self.seconds - self._prepared}

    def preempted(self, *, waits: bool) -> None:
        """`waits` if it has no slot left."""
        self.traffic.slot_preemptions.inc()
        if waits:
            self._wait()

    def interrupted(self, error: PeerUnavailable) -> None:
        log.info("Placing %s again: %s", self.id, error.message, extra={"request_id": self.id})
        self.resumes += 1
        self.traffic.resumes.inc()
        self._phase("resume", self.seconds, error.member)

    def flowing(self, placement: Placement, waited: float, timing: Timing) -> None:
        """A placement's first token is here after `waited` seconds, and `timing` is the workers' account of those."""
        if self.ttft is not None and self.phases[-1].name != "prefill":
            return
        now = self.seconds
        assert placement.decode is not None
        decode = placement.decode.peer.id
        prefill = placement.prefill.peer.id if placement.prefill and timing.transfer else decode
        stages = {"queue": timing.queue, "prefill": timing.prefill, "transfer": timing.transfer}
        stages["relay"] = max(0.0, waited - sum(stages.values()))
        if self.phases[-1].name == "prefill":
            at = self.phases.pop().start
            where = {"prefill": prefill, "transfer": f"{prefill} → {decode}"}
            for name, seconds in stages.items():
                if seconds:
                    self._phase(name, min(at, now), where.get(name, ""))
                at += seconds
        self._phase("decode", now, decode)
        if self.ttft is None:
            self.ttft = now
            self.traffic.ttft.observe(now)
            stages |= {"prepare": self._prepared, "queue": now - waited - self._prepared + timing.queue}
            self.stages = stages
            for name, seconds in stages.items():
                self.traffic.ttft_stages[name].observe(seconds)
            self._span.note(first_token_seconds=now, **{f"{name}_seconds": value for name, value in stages.items()})

    def count_prompt(self, tokens: int, cached: int = 0) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.traffic.prompt_tokens.inc(tokens)
        self.traffic.cached_tokens.inc(cached)

    def count_reasoning(self, tokens: int, *, forced: bool) -> None:
        self.forced_thoughts += forced
        self.traffic.reasoning_tokens.inc(tokens)
        self.traffic.forced_reasoning.inc(forced)

    def _wait(self) -> None:
        self.traffic.queue_length.inc()
        self._waiting = Span("queue", self.traceparent, self.id)
        if self.phases[-1].name != "resume":
            self._phase("queue", self.seconds)

    def _end_wait(self, outcome: str) -> None:
        if self._waiting is not None:
            self.traffic.queue_length.dec()
            self._waiting.end(outcome)
            self._waiting = None

    def _counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "resumes": self.resumes,
            "forced_thoughts": self.forced_thoughts,
        }

    def _phase(self, name: str, start: float, member: str = "") -> None:
        last = self.phases[-1]
        if self.outcome:
            return
        if (last.name, last.member) == (name, member) or len(self.phases) >= _MOST_PHASES:
            last.end = None
        else:
            last.end = start
            self.phases.append(Phase(name, start, member=member))
