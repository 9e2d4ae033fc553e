"""A seeded simulation of the controller's own policy, beside fixed sizes and a HorizontalPodAutoscaler on CPU.

    python -m tests.bench.scaling

The policy is the product's. The cluster is a queueing model in steps of a second, whose speeds are assumptions.
"""

import argparse
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from cleave.controller.demand import DecodeLoad, PrefillLoad
from cleave.controller.policy import Fleet, Policy
from cleave.controller.settings import ControllerSettings

ROLES = ("prefill", "decode")
PROMPT, PROMPT_SPREAD, REPLY = 2000, 0.7, 400  # mean tokens; prompts are log-normal and replies geometric
PREFILL_RATE = 10_000  # tokens a second
STEP, STEP_PER_STREAM = 0.020, 0.0006  # a decode step's seconds
SLOTS, KV_TOKENS = 64, 160_000
START_SECONDS = 90
DRAIN_SECONDS = {"prefill": 2, "decode": 60}  # a worker that leaves is paid for this long
QUEUE_TIMEOUT = 300
TTFT_TARGET, ITL_TARGET = 2.0, 0.05
PROBES = 16  # requests whose TTFT is drawn each second


def daily(random, hours=24):
    """Requests a second, as a share of the peak: a day with its night at a fifth of its noon, and slow noise."""
    seconds = np.arange(hours * 3600)
    noise = np.interp(seconds, np.arange(0, seconds.size + 1, 600), random.normal(1, 0.04, hours * 6 + 1))
    shape = (0.6 - 0.4 * np.cos(2 * np.pi * seconds / seconds.size)) * noise
    return shape / shape.max()


def bursty(random, hours=8):
    """Each hour has a burst of two to four times the base load, that rises in two minutes and lasts 5 to 20."""
    seconds = np.arange(hours * 3600)
    shape = np.ones(seconds.size)
    for hour in range(hours):
        corners = 3600 * hour + np.cumsum([random.uniform(300, 1800), 120, random.uniform(300, 1200), 120])
        shape += np.interp(seconds, corners, np.array([0, 1, 1, 0]) * random.uniform(1, 3))
    return shape / shape.max()


def sizes_for(rate):
    """What an operator who knew the load would choose: prefill 80% busy, and decode at 90% of the ITL target."""
    itl = 0.9 * ITL_TARGET
    return {
        "prefill": math.ceil(rate * PROMPT / PREFILL_RATE / 0.8),
        "decode": math.ceil(rate * REPLY * itl / ((itl - STEP) / STEP_PER_STREAM)),
    }


class SimulatedFleet:
    def __init__(self, role, ready):
        self.ready = ready
        self._drain = DRAIN_SECONDS[role]
        self._starting, self._leaving = deque(), deque()

    @property
    def replicas(self):
        return self.ready + len(self._starting)

    @property
    def leaving(self):
        return len(self._leaving)

    def resize(self, now, replicas):
        while self.replicas < replicas:
            self._starting.append(now + START_SECONDS)
        while self.replicas > replicas and self._starting:
            self._starting.pop()
        while self.replicas > replicas:
            self.ready -= 1
            self._leaving.append(now + self._drain)

    def advance(self, now):
        while self._starting and self._starting[0] <= now:
            self._starting.popleft()
            self.ready += 1
        while self._leaving and self._leaving[0] <= now:
            self._leaving.popleft()


class Model:
    """A request waits for a decode slot, holds it while prefill computes its prompt, and then streams."""

    def __init__(self, random, sizes):
        self.fleets = {role: SimulatedFleet(role, sizes[role]) for role in ROLES}
        self.cpu = dict.fromkeys(ROLES, 0.0)  # the share of the last second that a worker computed
        self._random = random
        self._waiting = self._backlog = self._streams = self._served = 0
        self._ttfts, self._itls = deque(maxlen=30), deque(maxlen=30)

    def second(self, rate):
        """Gives the requests that came, the share of them with a first token in time, the streams, and their ITL."""
        random, prefills, decodes = self._random, self.fleets["prefill"].ready, self.fleets["decode"].ready
        itl = STEP + STEP_PER_STREAM * math.ceil(min(self._streams / decodes, SLOTS))
        self._streams -= random.binomial(self._streams, 1 / (itl * REPLY))
        came = random.poisson(rate)
        admitted = min(self._waiting + came, max(decodes * SLOTS - self._streams - self._backlog, 0))
        capacity = prefills * PREFILL_RATE // PROMPT
        self._served = min(self._backlog + admitted, capacity)
        throughput = min(capacity, decodes * SLOTS / ((STEP + STEP_PER_STREAM * SLOTS) * REPLY))
        self._waiting = min(self._waiting + came - admitted, int(throughput * QUEUE_TIMEOUT))  # the rest get 429
        self._backlog += admitted - self._served
        self._streams += self._served

        # Within the second, prompts meet in a queue with many servers: Sakasegawa's formula gives its mean wait.
        use = min(rate / capacity, 0.95)
        chance = use ** (math.sqrt(2 * (prefills + 1)) - 1)
        waits = (random.random(PROBES) < chance) * random.exponential(1 / (capacity * (1 - use)), PROBES)
        own = random.lognormal(math.log(PROMPT) - PROMPT_SPREAD**2 / 2, PROMPT_SPREAD, PROBES) / PREFILL_RATE
        ttfts = waits + own + (self._waiting / throughput + self._backlog / capacity + itl)
        self._ttfts.append(ttfts)
        self._itls.append(itl)
        self.cpu = {"prefill": self._served / capacity, "decode": min(self._streams / decodes, 1)}
        return came, np.count_nonzero(ttfts <= TTFT_TARGET) / PROBES, self._streams, itl

    def loads(self):
        """What the heartbeats of this instant would add up to."""
        prefills, decodes = self.fleets["prefill"].ready, self.fleets["decode"].ready
        running = int(self._random.poisson(self._served * PROMPT / PREFILL_RATE))
        prompts, held = running + self._backlog, self._streams + self._backlog
        ttft = _ninetieth(np.concatenate(self._ttfts))
        kv_use = min(held * (PROMPT + REPLY) / (decodes * KV_TOKENS), 1)
        return {
            "prefill": PrefillLoad(prefills, min(prompts, prefills), prompts, prompts * PROMPT, ttft),
            "decode": DecodeLoad(decodes, held + self._waiting, decodes * SLOTS, kv_use, _ninetieth(self._itls)),
        }


def _ninetieth(values):
    return float(np.sort(values)[len(values) * 9 // 10])


class Controller:
    """The default settings, but for the ITL target and the bounds."""

    def __init__(self, most):
        self._settings = ControllerSettings(
            prefill_deployment="prefill",
            decode_deployment="decode",
            prefill_max=most["prefill"],
            decode_max=most["decode"],
            target_first_token_seconds=TTFT_TARGET,
            target_gap_seconds=ITL_TARGET,
        )
        self._policy = Policy(self._settings)

    def act(self, now, model):
        if now % self._settings.interval == 0:
            loads = model.loads()
            seen = {role: Fleet(fleet.replicas, loads[role], fleet.leaving) for role, fleet in model.fleets.items()}
            for role, decision in self._policy.decide(now, seen).items():
                model.fleets[role].resize(now, decision.replicas)


class CpuAutoscaler:
    """Kubernetes' algorithm with its default behaviour, aiming at 70% of the CPU that a busy worker uses."""

    def __init__(self, most):
        self._most = most
        self._cpu = {role: deque(maxlen=15) for role in ROLES}
        self._advice = {role: deque(maxlen=300 // 15) for role in ROLES}

    def act(self, now, model):
        for role, fleet in model.fleets.items():
            self._cpu[role].append(model.cpu[role])
            if now % 15 == 14:
                ratio, present = sum(self._cpu[role]) / 15 / 0.7, fleet.replicas
                if ratio > 1:  # pods that are not ready count as idle, and cannot turn growth into shrinking
                    ratio = max(ratio * fleet.ready / present, 1)
                wanted = math.ceil(ratio * (present if ratio > 1 else fleet.ready))
                wanted = present if abs(ratio - 1) <= 0.1 else wanted
                self._advice[role].append(wanted)
                if wanted < present:
                    wanted = min(max(self._advice[role]), present)
                fleet.resize(now, max(min(wanted, max(2 * present, present + 4), self._most[role]), 1))


@dataclass
class Outcome:
    ttfts: float  # the share of requests within the target
    itls: float  # the share of tokens within the target
    hours: dict
    peak: int


def simulate(rates, sizes, scaler=None, seed=0):
    model = Model(np.random.default_rng(seed), sizes)
    requests = prompt = tokens = smooth = peak = 0
    seconds = dict.fromkeys(ROLES, 0)
    for now, rate in enumerate(rates.tolist()):
        for role, fleet in model.fleets.items():
            fleet.advance(now)
            seconds[role] += fleet.replicas + fleet.leaving
        came, in_time, streams, itl = model.second(rate)
        requests, prompt = requests + came, prompt + came * in_time
        tokens, smooth = tokens + streams / itl, smooth + (itl <= ITL_TARGET) * streams / itl
        peak = max(peak, sum(fleet.replicas for fleet in model.fleets.values()))
        if scaler:
            scaler.act(now, model)
    return Outcome(prompt / requests, smooth / tokens, {role: seconds[role] / 3600 for role in ROLES}, peak)


def compare(rates, most, seed):
    start = sizes_for(rates[0])
    ours = simulate(rates, start, Controller(most), seed)
    same_cost = {role: round(hours * 3600 / len(rates)) for role, hours in ours.hours.items()}
    return {
        "`cleave controller`": ours,
        "fixed, for the peak": simulate(rates, sizes_for(rates.max()), seed=seed),
        "fixed, at the controller's mean": simulate(rates, same_cost, seed=seed),
        "HPA on CPU": simulate(rates, start, CpuAutoscaler(most), seed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    print("| Load | Most workers | Sized by | TTFT in time | ITL in time | Worker-hours | Peak workers |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for shape in (daily, bursty):
        for limit in (20, 1000):
            most = {"prefill": limit * 2 // 5, "decode": limit * 3 // 5}
            rates = shape(np.random.default_rng(seed)) * limit * 1.1  # the peak needs about three quarters of them
            for name, outcome in compare(rates, most, seed).items():
                figures = f"{outcome.ttfts:.1%} | {outcome.itls:.1%} | {sum(outcome.hours.values()):,.0f}"
                print(f"| {shape.__name__} | {limit:,} | {name} | {figures} | {outcome.peak:,} |", flush=True)


if __name__ == "__main__":
    main()
