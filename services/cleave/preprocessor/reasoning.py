"""What a request asks of the model's reasoning: whether there is any, and its limit."""

from cleave.errors import InvalidRequest
from cleave.v1.inference_pb2 import Reasoning
from cleave.v1.job_pb2 import JobReasoning

# Thinking tokens for each `reasoning_effort`; -1 is no limit.
EFFORT_LIMITS = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096, "high": 16384, "xhigh": -1, "max": -1}


def check_reasoning(reasoning: Reasoning) -> None:
    if reasoning.reasoning_effort not in ("", *EFFORT_LIMITS):
        raise InvalidRequest(f"`reasoning_effort` must be one of {', '.join(EFFORT_LIMITS)}.", param="reasoning_effort")


def thinking_variables(reasoning: Reasoning) -> dict[str, bool | str]:
    """What the chat template is told."""
    variables: dict[str, bool | str] = {}
    if reasoning.HasField("enable_thinking"):
        variables["enable_thinking"] = reasoning.enable_thinking
    if reasoning.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif reasoning.reasoning_effort:
        variables["reasoning_effort"] = reasoning.reasoning_effort
    return variables


def job_reasoning(parser: str, reasoning: Reasoning, state: "JobReasoning.State.ValueType") -> JobReasoning:
    limits = (
        reasoning.thinking_budget if reasoning.HasField("thinking_budget") else -1,
        reasoning.reasoning_max_tokens if reasoning.HasField("reasoning_max_tokens") else -1,
        EFFORT_LIMITS.get(reasoning.reasoning_effort, -1),
    )
    return JobReasoning(
        parser=parser,
        state=state,
        limit=min((limit for limit in limits if limit >= 0), default=None),
        stop_sentence=reasoning.think_stop_sentence,
    )
