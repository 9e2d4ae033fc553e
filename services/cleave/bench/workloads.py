"""What to send, and when."""

import itertools
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Arrival:
    at: float  # seconds from the start
    prompt_tokens: int
    new_tokens: int
    watched: bool = True  # its inter-token latencies count


WORKLOADS = {
    "single": [Arrival(0, 32, 96)],
    "batch": [Arrival(0, 128, 64)] * 16,
    "mixed": [Arrival(0, 32, 200)] * 4 + [Arrival(at, 1536, 4, watched=False) for at in (1.5, 4.5, 7.5)],
    "long": [Arrival(0, 4096, 64)],
}


def poisson(rate: float, requests: int, prompt_tokens: int, new_tokens: int, chance: random.Random) -> list[Arrival]:
    times = itertools.accumulate((chance.expovariate(rate) for _ in range(requests - 1)), initial=0.0)
    return [Arrival(at, prompt_tokens, new_tokens) for at in times]
