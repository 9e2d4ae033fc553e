"""What the serving benchmarks share: playing workloads, and printing tables."""

import random
import statistics

import uvloop

from cleave.bench.client import Endpoint, play
from cleave.bench.figures import Targets, summarize
from cleave.bench.workloads import WORKLOADS, Arrival

# Greedy text after a random prompt soon repeats itself, which guessing from the context would turn into a false lead.
NO_GUESSING = ("--speculative-tokens", 0)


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
