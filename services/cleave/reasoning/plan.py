"""Turns a job's reasoning budget into the plan that the sampler obeys."""

from functools import lru_cache
from typing import TYPE_CHECKING

from cleave.text.forms import CALL_OPEN, THINK_CLOSE, THINK_OPEN
from cleave.v1.inference_pb2 import TokenIds
from cleave.v1.job_pb2 import Job
from cleave.v1.plan_pb2 import Plan

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer


def make_plan(job: Job, tokenizer: "Tokenizer") -> Plan | None:
    """None for a job with no reasoning to look for."""
    if not job.HasField("reasoning"):
        return None
    reasoning = job.reasoning
    plan = Plan(
        state=reasoning.state,
        open_marker=THINK_OPEN.encode(),
        close_marker=THINK_CLOSE.encode(),
        closings=_closings(tokenizer),
        constrained=bool(job.grammar),
        call_marker=CALL_OPEN.encode() if job.HasField("tool_use") else b"",
    )
    if reasoning.HasField("limit") and reasoning.limit >= 0:
        plan.sentence.extend(tokenizer.encode_continuation(reasoning.stop_sentence, literal=True))
        plan.free_tokens = max(reasoning.limit - len(plan.sentence), 0)
    return plan


@lru_cache(maxsize=4)
def _closings(tokenizer: "Tokenizer") -> tuple[TokenIds, ...]:
    rests = (THINK_CLOSE[k:] for k in range(len(THINK_CLOSE)))
    whole = tokenizer.token_id(THINK_CLOSE)
    return tuple(
        TokenIds(ids=[whole] if rest == THINK_CLOSE and whole is not None else tokenizer.encode_continuation(rest))
        for rest in rests
    )
