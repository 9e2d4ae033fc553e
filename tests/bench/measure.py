"""What the serving benchmarks share: playing workloads, and printing tables."""

import functools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvloop

from cleave.bench.client import Endpoint, play
from cleave.bench.figures import Targets, summarize
from cleave.bench.workloads import WORKLOADS, Arrival
from cleave.ops.cpu.cores import usable_cores

# Greedy text after a random prompt soon repeats itself, which prompt lookup would turn into a false lead.
NO_SPECULATION = ("--speculative-tokens", 0)


@functools.cache
def _gibibyte():
    """Kept, because a virtual machine stalls for a while after so much is freed."""
    return np.ones(1 << 28, np.uint32)


def bandwidth():
    """Bytes a second that all cores read together from memory: the best of several passes."""
    cores, _ = usable_cores()
    parts, best = np.array_split(_gibibyte(), cores), float("inf")
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(12):
            began = time.perf_counter()
            list(threads.map(np.max, parts))
            best = min(best, time.perf_counter() - began)
    return _gibibyte().nbytes / best


def traces(server, arrivals):
    played = uvloop.run(play(Endpoint(server.url), arrivals, random.Random()))
    assert all(trace.tokens == trace.arrival.new_tokens for trace in played), [trace.error for trace in played]
    return played


def figures(server, workload):
    return summarize(traces(server, WORKLOADS[workload]), Targets())


def warm(server):
    traces(server, [Arrival(0, 80, 8)] * 2)
    return server


def take_turns(servers, workload, rounds):
    """Each server's figures, round by round, so that a machine's slow minute falls on all alike."""
    results = {name: [] for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            results[name].append(figures(server, workload))
    return results


def median(runs, figure):
    return statistics.median(getattr(run, figure) for run in runs)


def table(header, *rows):
    def line(cells):
        return "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |"

    print("\n".join(["", line(header), "|" + "---|" * len(header), *map(line, rows), ""]), flush=True)
