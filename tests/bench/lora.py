"""What LoRA adapters cost on the `batch` workload: eight of rank 16 on every linear layer, two requests for each.

    python -m tests.bench.lora [--rounds 5] [--before CHECKOUT]

Each figure is the median, over the rounds, of a speed over that of a server without adapters in the same round.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from cleave.bench.client import Endpoint, play
from cleave.bench.workloads import WORKLOADS
from tests.adapters.folders import write_adapter
from tests.bench.measure import NO_SPECULATION, table, warm
from tests.cluster.launch import SMOL, Cluster

NAMES = [f"adapter-{number}" for number in range(8)]


async def tokens_per_second(server, models):
    arrivals = WORKLOADS["batch"][:: len(models)]
    played = await asyncio.gather(*(play(Endpoint(server.url, model), arrivals, random.Random()) for model in models))
    traces = [trace for each in played for trace in each]
    assert all(trace.tokens == trace.arrival.new_tokens for trace in traces), [trace.error for trace in traces]
    return sum(trace.tokens for trace in traces) / max(trace.chunks[-1] for trace in traces)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--before", type=Path, help="a checkout of Cleave from before it had adapters")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder, base = Path(stack.enter_context(tempfile.TemporaryDirectory())), [SMOL] * len(NAMES)
        modules = [f"{name}={write_adapter('smollm2', folder / name, seed=name)}" for name in NAMES]

        def serve(*flags, env=None):
            return warm(stack.enter_context(Cluster(*NO_SPECULATION, *flags, env=env)))

        loaded = serve("--lora-modules", *modules)
        runs = {"none loaded": (serve(), base), "eight loaded, none asked for": (loaded, base)}
        runs["eight in one batch"] = loaded, NAMES
        if options.before:
            runs["before adapters"] = serve(env={"PYTHONPATH": str(options.before / "services")}), base
        rounds = [
            {name: uvloop.run(tokens_per_second(*run)) for name, run in runs.items()} for _ in range(options.rounds)
        ]
    rows = []
    for name in runs:
        ratios = [each[name] / each["none loaded"] for each in rounds]
        speed = statistics.median(each[name] for each in rounds)
        rows.append((name, speed, statistics.median(ratios), min(ratios), max(ratios)))
    table(("batch", "tokens/s", "over none loaded", "least", "most"), *rows)


if __name__ == "__main__":
    main()
