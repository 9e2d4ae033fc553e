"""The controller's settings, declared once: its flags, its variables and the chart's schema come from here."""

from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from cleave.settings import Count, Flag, Fraction, Positive, Seconds, Settings

# The settings of every service that the controller reads too.
SHARED = ("redis_url", "redis_password", "cluster_name", "bind_host", "metrics_port", "log_format", "log_level")

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
Duration = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_flag = partial(Flag, roles=("controller",))


class ScalingTargets(BaseModel):
    """Each fleet may have its own."""

    target_queued_tokens: Annotated[Positive, _flag("Prompt tokens waiting for each prefill worker.")] = 4096
    target_first_token_seconds: Annotated[Duration, _flag("The 90th percentile of the TTFT.")] = 2
    target_prefill_use: Annotated[Fraction, _flag("The share of the time that prefill workers are busy.")] = 0.7
    target_kv_use: Annotated[Fraction, _flag("The share of decode's KV blocks, and of its slots, in use.")] = 0.7
    target_gap_seconds: Annotated[Duration, _flag("The 90th percentile of the inter-token latency.")] = 0.1

    scale_up_window: Annotated[Seconds, _flag("Seconds over which demand is averaged.")] = 20
    scale_down_window: Annotated[Seconds, _flag("Seconds for which demand must stay low before workers go.")] = 300


class FleetSpec(ScalingTargets):
    """The workers of one role and one model."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, alias_generator=lambda name: name.replace("_", "-")
    )

    deployment: Name  # in Kubernetes
    role: Literal["prefill", "decode"]
    model: str = ""  # as gateways name it; empty, all of their load counts
    min: Positive = 1
    max: Positive = 4
    gpus: Count = 0  # of one worker


def _fleet(text: str) -> str:
    try:
        FleetSpec.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join(map(str, (*first["loc"], first["msg"])))) from None
    return text


class ControllerSettings(ScalingTargets, Settings):
    namespace: Annotated[Name, _flag("The namespace of the Deployments and the Lease.")] = "default"
    lease: Annotated[Name, _flag("The Lease that elects the leader. It must exist.")] = "cleave-controller"
    interval: Annotated[Duration, _flag("Seconds between decisions. A silent leader is replaced after four.")] = 5

    prefill_deployment: Annotated[Name | None, _flag("The Deployment of prefill workers, if they are scaled.")] = None
    prefill_min: Annotated[Positive, _flag("The fewest prefill workers.")] = 1
    prefill_max: Annotated[Positive, _flag("The most prefill workers.")] = 4
    prefill_gpus: Annotated[Count, _flag("The GPUs of one prefill worker.")] = 0
    decode_deployment: Annotated[Name | None, _flag("The Deployment of decode workers, if they are scaled.")] = None
    decode_min: Annotated[Positive, _flag("The fewest decode workers.")] = 1
    decode_max: Annotated[Positive, _flag("The most decode workers.")] = 4
    decode_gpus: Annotated[Count, _flag("The GPUs of one decode worker.")] = 0
    fleet: Annotated[
        tuple[Annotated[str, AfterValidator(_fleet)], ...],
        _flag(
            "With several models, one role's workers of one: a JSON object with deployment, role, model, min, max, "
            "gpus and any targets or windows of its own; repeatable."
        ),
    ] = ()
    gpu_budget: Annotated[Positive | None, _flag("The GPUs that all workers may hold together.")] = None

    def fleets(self) -> list[FleetSpec]:
        """All that are scaled, each with its own targets or else the common ones."""
        given = [FleetSpec.model_validate_json(text).model_dump(exclude_unset=True) for text in self.fleet]
        for role in ("prefill", "decode"):
            own = {what: getattr(self, f"{role}_{what}") for what in ("deployment", "min", "max", "gpus")}
            given += [own | {"role": role}] if own["deployment"] else []
        targets = self.model_dump(include=set(ScalingTargets.model_fields))
        return [FleetSpec.model_validate(targets | each) for each in given]
