"""Turns a job's reasoning budget into the plan that the sampler obeys."""

from functools import lru_cache
from typing import TYPE_CHECKING

from cleave.formats.choice import REASONINGS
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
    form = REASONINGS[reasoning.parser]
    plan = Plan(
        state=reasoning.state,
        open_marker=form.opening.encode(),
        close_marker=form.closing.encode(),
        closings=_closings(tokenizer, form.closing),
        constrained=bool(job.grammar),
        marker_heads=[form.opening_head.encode(), form.closing_head.encode()],
    )
    if reasoning.HasField("limit") and reasoning.limit >= 0:
        plan.sentence.extend(tokenizer.encode_continuation(reasoning.stop_sentence, literal=True))
        plan.free_tokens = max(reasoning.limit - len(plan.sentence), 0)
    return plan


@lru_cache(maxsize=4)
def _closings(tokenizer: "Tokenizer", closing: str) -> tuple[TokenIds, ...]:
    rests = (closing[k:] for k in range(len(closing)))
    whole = tokenizer.token_id(closing)
    return tuple(
        TokenIds(ids=[whole] if rest == closing and whole is not None else tokenizer.encode_continuation(rest))
        for rest in rests
    )
