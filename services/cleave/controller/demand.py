"""From the members' heartbeats to the number of workers that each role's load calls for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cleave.controller.settings import ScalingTargets
from cleave.v1.cluster_pb2 import Load, Member

# Latency is steered to this share of its target, so that it stays under the target rather than around it.
_HEADROOM = 0.85


@dataclass(frozen=True, order=True)
class Demand:
    workers: float
    reason: str = field(compare=False)


@dataclass(frozen=True)
class PrefillLoad:
    workers: int
    busy: int  # workers with a prompt
    prompts: int
    queued_tokens: int
    ttft_seconds: float

    @staticmethod
    def of(workers: Sequence[Member], gateways: Sequence[Load]) -> "PrefillLoad":
        return PrefillLoad(
            workers=len(workers),
            busy=sum(worker.load.requests > 0 for worker in workers),
            prompts=sum(worker.load.requests for worker in workers),
            queued_tokens=sum(worker.load.queued_tokens for worker in workers),
            ttft_seconds=_by_requests(gateways, [gateway.ttft_seconds for gateway in gateways]),
        )

    def demand(self, targets: ScalingTargets) -> Demand:
        demands = [
            # Queues are empty until the workers are nearly full, so they cannot say how many may go. This can.
            Demand(self.busy / targets.target_prefill_use, f"{self.busy} of {self.workers} workers are busy"),
            Demand(
                min(self.queued_tokens / targets.target_queued_tokens, self.prompts),  # a prompt has one worker
                f"{self.queued_tokens} prompt tokens are queued, against {targets.target_queued_tokens} a worker",
            ),
        ]
        # A first token is also slow when its prompt is long or decode is full. Workers help only if prompts wait.
        if self.prompts > self.busy:
            seconds, target = self.ttft_seconds, targets.target_first_token_seconds
            workers = min(self.busy * seconds / (target * _HEADROOM), self.prompts)
            demands.append(Demand(workers, f"the TTFT is {seconds:.2f} s, against {target:g} s"))
        return max(demands)


@dataclass(frozen=True)
class DecodeLoad:
    workers: int
    streams: int  # running, or waiting at a gateway for a slot
    slots: int
    kv_use: float  # the workers' mean share of blocks held
    itl_seconds: float

    @staticmethod
    def of(workers: Sequence[Member], gateways: Sequence[Load], elsewhere: int) -> "DecodeLoad":
        """`elsewhere` counts the gateways' requests that more decode workers would not help."""
        loads = [worker.load for worker in workers]
        running = sum(load.requests for load in loads)
        return DecodeLoad(
            workers=len(workers),
            streams=max(running, sum(gateway.requests for gateway in gateways) - elsewhere),
            slots=sum(worker.slots for worker in workers),
            kv_use=sum(load.blocks_held / max(load.blocks_total, 1) for load in loads) / len(workers),
            itl_seconds=_by_requests(loads, [load.itl_seconds for load in loads]),
        )

    def demand(self, targets: ScalingTargets) -> Demand:
        use, itl = targets.target_kv_use, targets.target_gap_seconds
        fullest = max(
            Demand(self.workers * self.kv_use / use, f"KV use is {self.kv_use:.0%}, against {use:.0%}"),
            Demand(
                self.workers * self.streams / max(self.slots, 1) / use,
                f"{self.streams} streams want {self.slots} slots",
            ),
            Demand(
                self.workers * self.itl_seconds / (itl * _HEADROOM),
                f"the inter-token latency is {self.itl_seconds * 1000:.0f} ms, against {itl * 1000:g} ms",
            ),
        )
        # A target that one stream alone on a worker cannot meet must not buy workers without end.
        if fullest.workers > self.streams:
            return Demand(self.streams, f"there are {self.streams} streams, and {fullest.reason}")
        return fullest


def _by_requests(loads: Sequence[Load], percentiles: Sequence[float]) -> float:
    """The mean of the members' percentiles, weighted by their requests. Zero means that a member saw nothing."""
    seen = [(value, max(load.requests, 1)) for load, value in zip(loads, percentiles, strict=True) if value]
    return sum(value * weight for value, weight in seen) / max(sum(weight for _, weight in seen), 1)
