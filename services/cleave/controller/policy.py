"""How many workers each role gets: demand, steadied over time, within the bounds and the GPU budget."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from cleave.controller.demand import DecodeLoad, Demand, PrefillLoad
from cleave.controller.settings import ControllerSettings
from cleave.errors import StartupError

_TOLERANCE = 0.05  # demand this close to the present size changes nothing
# A backlog grows for as long as new workers load, and overstates the need. So demand is believed only up to this
# multiple of the workers that already serve.
_MOST_GROWTH = 3
_LONGEST_BREAK = 10  # rounds; after a longer one, as when the process was frozen, the windows start again


@dataclass(frozen=True)
class Fleet:
    """What is known of one role at one moment."""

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


class _Role:
    def __init__(self, settings: ControllerSettings, least: int, most: int, gpus: int) -> None:
        self.least, self.most, self.gpus = least, most, gpus
        self._settings = settings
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

    def _steadied(self, now: float, fleet: Fleet) -> Decision:
        if fleet.load is None:
            self.forget()
            return Decision(fleet.replicas, "the load is unknown")
        up, down = self._settings.scale_up_window, self._settings.scale_down_window
        if self._samples and now - self._samples[-1][0] > _LONGEST_BREAK * self._settings.interval:
            self.forget()
        demand = fleet.load.demand(self._settings)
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
    def __init__(self, settings: ControllerSettings) -> None:
        self._budget = settings.gpu_budget
        self._roles: dict[str, _Role] = {}
        if settings.prefill_deployment:
            self._roles["prefill"] = _Role(settings, settings.prefill_min, settings.prefill_max, settings.prefill_gpus)
        if settings.decode_deployment:
            self._roles["decode"] = _Role(settings, settings.decode_min, settings.decode_max, settings.decode_gpus)
        if not self._roles:
            raise StartupError("There is nothing to scale: give --prefill-deployment, --decode-deployment or both.")
        for name, role in self._roles.items():
            if role.least > role.most:
                raise StartupError(f"--{name}-min {role.least} is above --{name}-max {role.most}.")
        needed = sum(role.least * role.gpus for role in self._roles.values())
        if self._budget is not None and not needed:
            raise StartupError("--gpu-budget has no effect unless --prefill-gpus or --decode-gpus is set.")
        if self._budget is not None and needed > self._budget:
            raise StartupError(f"--gpu-budget {self._budget} is less than the {needed} GPUs of the fewest workers.")

    def forget(self) -> None:
        """After a break in the readings, nothing shrinks until a whole window has been watched again."""
        for role in self._roles.values():
            role.forget()

    def decide(self, now: float, fleets: Mapping[str, Fleet]) -> dict[str, Decision]:
        decisions = {name: role.decide(now, fleets[name]) for name, role in self._roles.items()}
        if self._budget is not None:
            wanted = {name: decisions[name].replicas for name, role in self._roles.items() if role.gpus}
            for name, replicas in self._share(self._budget, wanted, fleets).items():
                if replicas < wanted[name]:
                    reason = f"{decisions[name].reason}; the budget of {self._budget} GPUs allows {replicas}"
                    decisions[name] = Decision(replicas, reason, short=True)
        return decisions

    def _share(self, budget: int, wanted: Mapping[str, int], fleets: Mapping[str, Fleet]) -> dict[str, int]:
        """Starts from what each role has, since a GPU that changes hands does no work while a model loads."""
        roles = {name: self._roles[name] for name in wanted}
        have = {name: max(min(wanted[name], fleets[name].replicas), role.least) for name, role in roles.items()}

        def free() -> int:
            return budget - sum(have[name] * role.gpus for name, role in roles.items())

        def strain(name: str, workers: int) -> float:
            return roles[name].mean.workers / workers if fleets[name].load else 1.0

        def neediest() -> str | None:
            short = [name for name in roles if have[name] < wanted[name]]
            return max(short, key=lambda name: strain(name, have[name]), default=None)

        while free() < 0:
            spare = [name for name, role in roles.items() if have[name] > role.least]
            have[min(spare, key=lambda name: strain(name, have[name] - 1))] -= 1

        while (taker := neediest()) is not None:
            if (lack := roles[taker].gpus - free()) > 0:
                giver = next((name for name in roles if name != taker), None)
                if giver is None or fleets[giver].load is None or fleets[giver].silent:
                    break
                left = have[giver] - math.ceil(lack / roles[giver].gpus)
                # Even at its recent peak the giver must be left better off than the taker is, or it would ask back.
                peak = roles[giver].peak.workers * (1 + _TOLERANCE)
                if left < roles[giver].least or peak / left >= strain(taker, have[taker]):
                    break
                have[giver] = left
            have[taker] += 1

        # GPUs are given out only once the pods that held them have gone.
        room = budget - sum((fleets[name].replicas + fleets[name].leaving) * role.gpus for name, role in roles.items())
        for name, role in roles.items():
            if have[name] > (present := fleets[name].replicas):
                have[name] = max(min(have[name], present + max(room, 0) // role.gpus), role.least)
                room -= (have[name] - present) * role.gpus
        return have
