"""Divides one budget of GPUs among the fleets of all models and roles."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuClaim:
    """In workers, but for `gpus`."""

    gpus: int  # of one worker
    least: int
    present: int
    leaving: int  # they drain, and still hold their GPUs
    wanted: int
    mean: float | None  # its demand; None if that is unknown
    peak: float  # the demand that it must still meet if it gives GPUs away

    def strain(self, workers: int) -> float:
        return 1.0 if self.mean is None else self.mean / workers


Sizes = dict[str, int]


def share(budget: int, claims: Mapping[str, GpuClaim]) -> Sizes:
    """Starts from what each fleet has, since a GPU that changes hands does no work while a model loads."""
    have = {name: max(min(claim.wanted, claim.present), claim.least) for name, claim in claims.items()}
    while _gpus(claims, have) > budget:
        spare = [name for name, claim in claims.items() if have[name] > claim.least]
        have[min(spare, key=lambda name: claims[name].strain(have[name] - 1))] -= 1

    stuck: set[str] = set()  # they do not keep the others from GPUs that are free
    while short := [name for name, claim in claims.items() if have[name] < claim.wanted and name not in stuck]:
        taker = max(short, key=lambda name: claims[name].strain(have[name]))
        if (grown := _with_one_more(taker, budget, claims, have)) is None:
            stuck.add(taker)
        else:
            have = grown

    # GPUs are given out only once the pods that held them have gone.
    room = budget - sum((claim.present + claim.leaving) * claim.gpus for claim in claims.values())
    for name, claim in claims.items():
        if have[name] > claim.present:
            have[name] = max(min(have[name], claim.present + max(room, 0) // claim.gpus), claim.least)
            room -= (have[name] - claim.present) * claim.gpus
    return have


def _with_one_more(taker: str, budget: int, claims: Mapping[str, GpuClaim], have: Sizes) -> Sizes | None:
    """A fleet gives a worker's GPUs only if it is left better off than the taker is."""
    strain, sizes = claims[taker].strain(have[taker]), have | {taker: have[taker] + 1}
    while _gpus(claims, sizes) > budget:
        givers = {
            name: claim.peak / (sizes[name] - 1)
            for name, claim in claims.items()
            if name != taker and sizes[name] > claim.least
        }
        if not givers or min(givers.values()) >= strain:
            return None
        sizes[min(givers, key=givers.__getitem__)] -= 1
    return sizes


def _gpus(claims: Mapping[str, GpuClaim], sizes: Sizes) -> int:
    return sum(sizes[name] * claim.gpus for name, claim in claims.items())
