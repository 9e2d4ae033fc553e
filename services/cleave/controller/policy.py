"""How many workers each fleet gets: demand, steadied over time, within the bounds and the GPU budget."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from cleave.controller.budget import GpuClaim, share
from cleave.controller.demand import DecodeLoad, Demand, PrefillLoad
from cleave.controller.settings import ControllerSettings, FleetSpec
from cleave.errors import StartupError

_TOLERANCE = 0.05  # demand this close to the present size changes nothing
# A backlog grows for as long as new workers load, and overstates the need. So demand is believed only up to this
# multiple of the workers that already serve.
_MOST_GROWTH = 3
_LONGEST_BREAK = 10  # rounds; after a longer one, as when the process was frozen, the windows start again


@dataclass(frozen=True)
class Fleet:
    """What is known of one model's workers of one role, at one moment."""

    replicas: int
    load: PrefillLoad | DecodeLoad | None  # None: stale
    leaving: int = 0  # pods that drain, and still hold their GPUs
    rolling: bool = False
    silent: int = 0  # ready pods that report nothing, and so are missing from `load`


@dataclass(frozen=True)
class Decision:
    replicas: int
    reason: str
    short: bool = False  # the maximum or the budget withholds workers that the load calls for
    unsure: bool = False  # silent pods keep workers that the reported load does not call for


class _FleetPolicy:
    def __init__(self, spec: FleetSpec, interval: float) -> None:
        self.least, self.most, self.gpus = spec.min, spec.max, spec.gpus
        self._targets, self._interval = spec, interval
        self._samples: deque[tuple[float, Demand]] = deque()
        self._means: deque[tuple[float, Demand]] = deque()
        self._fresh_since: float | None = None

    @property
    def peak(self) -> Demand:
        return max(mean for _, mean in self._means)

    @property
    def mean(self) -> Demand:
        return self._means[-1][1]

    def forget(self) -> None:
        self._samples.clear()
        self._means.clear()
        self._fresh_since = None

    def decide(self, now: float, fleet: Fleet) -> Decision:
        wanted = self._steadied(now, fleet)
        if wanted.replicas < self.least:
            return Decision(
                self.least, wanted.reason if fleet.replicas > self.least else f"the minimum is {self.least}"
            )
        if wanted.replicas > self.most:
            short = fleet.load is not None and self.mean.workers > self.most
            reason = f"the maximum is {self.most}"
            return Decision(self.most, f"{self.mean.reason}; {reason}" if short else reason, short)
        return wanted

    def claim(self, fleet: Fleet, wanted: int) -> GpuClaim:
        mean = self.mean.workers if fleet.load else None
        # A fleet that gave GPUs below its recent peak would ask them back.
        peak = self.peak.workers * (1 + _TOLERANCE) if fleet.load and not fleet.silent else math.inf
        return GpuClaim(self.gpus, self.least, fleet.replicas, fleet.leaving, wanted, mean, peak)

    def _steadied(self, now: float, fleet: Fleet) -> Decision:
        if fleet.load is None:
            self.forget()
            return Decision(fleet.replicas, "the load is unknown")
        up, down = self._targets.scale_up_window, self._targets.scale_down_window
        if self._samples and now - self._samples[-1][0] > _LONGEST_BREAK * self._interval:
            self.forget()
        demand = fleet.load.demand(self._targets)
        believed = min(demand.workers, max(fleet.load.workers * _MOST_GROWTH, fleet.replicas))
        _slide(self._samples, now, up, Demand(believed, demand.reason))
        samples = [sample for _, sample in self._samples]
        _slide(self._means, now, down, Demand(sum(s.workers for s in samples) / len(samples), max(samples).reason))
        self._fresh_since = now if self._fresh_since is None else self._fresh_since
        watched = now - self._fresh_since

        if watched >= up and self.mean.workers > fleet.replicas * (1 + _TOLERANCE):
            return Decision(math.ceil(self.mean.workers), self.mean.reason)
        # In a rollout Kubernetes shrinks both versions in proportion, whichever pods are idle.
        if watched >= down and not fleet.rolling and self.peak.workers < fleet.replicas * (1 - _TOLERANCE):
            if fleet.silent and fleet.replicas > self.least:  # they may be the busiest, and would be the first to go
                return Decision(fleet.replicas, f"the load of {fleet.silent} of the ready pods is unknown", unsure=True)
            return Decision(math.ceil(self.peak.workers), f"at the peak of the last {down:g} s, {self.peak.reason}")
        return Decision(fleet.replicas, self.mean.reason)


def _slide(window: deque[tuple[float, Demand]], now: float, seconds: float, demand: Demand) -> None:
    window.append((now, demand))
    while window[0][0] < now - seconds:
        window.popleft()


class Policy:
    """It knows each fleet by the name of its Deployment."""

    def __init__(self, settings: ControllerSettings) -> None:
        self._budget, specs = settings.gpu_budget, settings.fleets()
        self._policies: dict[str, _FleetPolicy] = {}
        if not specs:
            raise StartupError("There is nothing to scale: give --prefill-deployment, --decode-deployment or --fleet.")
        for spec in specs:
            if spec.deployment in self._policies:
                raise StartupError(f"The Deployment {spec.deployment} is given twice.")
            if spec.min > spec.max:
                raise StartupError(f"{spec.deployment}: the minimum of {spec.min} is above the maximum of {spec.max}.")
            self._policies[spec.deployment] = _FleetPolicy(spec, settings.interval)
        needed = sum(spec.min * spec.gpus for spec in specs)
        if self._budget is not None and not needed:
            raise StartupError("--gpu-budget has no effect unless --prefill-gpus, --decode-gpus or a --fleet has GPUs.")
        if self._budget is not None and needed > self._budget:
            raise StartupError(f"--gpu-budget {self._budget} is less than the {needed} GPUs of the fewest workers.")

    def forget(self) -> None:
        """After a break in the readings, nothing shrinks until a whole window has been watched again."""
        for policy in self._policies.values():
            policy.forget()

    def decide(self, now: float, fleets: Mapping[str, Fleet]) -> dict[str, Decision]:
        decisions = {name: policy.decide(now, fleets[name]) for name, policy in self._policies.items()}
        if self._budget is not None:
            claims = {
                name: policy.claim(fleets[name], decisions[name].replicas)
                for name, policy in self._policies.items()
                if policy.gpus
            }
            for name, replicas in share(self._budget, claims).items():
                if replicas < claims[name].wanted:
                    reason = f"{decisions[name].reason}; the budget of {self._budget} GPUs allows {replicas}"
                    decisions[name] = Decision(replicas, reason, short=True)
        return decisions
