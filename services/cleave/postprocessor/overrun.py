"""Keeps `response_max_tokens` exact where decode must pass it to see whether the model opens reasoning."""

from collections.abc import Sequence

from cleave.reasoning.tracker import ReasoningTracker
from cleave.v1.decode_pb2 import Output
from cleave.v1.inference_pb2 import LENGTH, UNFINISHED
from cleave.v1.job_pb2 import Choice, Job, JobReasoning
from cleave.v1.plan_pb2 import Plan


def may_overrun(job: Job, plan: Plan) -> bool:
    limited = job.HasField("response_max_tokens") and job.response_max_tokens <= len(plan.open_marker)
    return limited and plan.state == JobReasoning.UNOPENED


class Overrun:
    """Holds back the tokens past the limit, and drops them unless they open reasoning."""

    def __init__(self, job: Job, plan: Plan, choice: Choice, token_bytes: Sequence[bytes]) -> None:
        self._limit = job.response_max_tokens
        self._tracker = ReasoningTracker(plan, token_bytes)
        self._opened = False
        self._count = 0
        self._held = Output()
        self._follow(choice.token_ids)

    def admit(self, output: Output) -> Output:
        """The tokens that are settled now, which may be none."""
        self._follow(output.token_ids)
        self._held.MergeFrom(output)
        settled = self._held
        if not self._opened and self._count > self._limit:
            if settled.finish_reason == UNFINISHED:
                return Output()
            del settled.token_ids[self._limit - self._count :]
            del settled.scores[len(settled.token_ids) :]
            settled.finish_reason = LENGTH
        self._held = Output()
        return settled

    def _follow(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if self._opened:
                return
            self._tracker.feed(token_id)
            self._opened = self._tracker.thinking
            self._count += 1
