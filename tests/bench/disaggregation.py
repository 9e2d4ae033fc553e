"""What a separate prefill worker buys under `mixed`, and what its KV transfer costs."""

import contextlib
import statistics
from pathlib import Path

from cleave.bench.figures import Targets, summarize
from cleave.bench.plot import plot_itl
from cleave.bench.workloads import WORKLOADS, Arrival
from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from tests.bench.llama import LlamaServer
from tests.bench.measure import NO_SPECULATION, table, traces, warm
from tests.cluster.launch import SMOL, Cluster

PICTURE = Path(__file__).parents[2] / "docs/images/gaps.png"


def first_token(server, tokens):
    (trace,) = traces(server, [Arrival(0, tokens, 1)])
    return trace.chunks[0] - trace.sent


def kv_transfer(local, shared, frames):
    """The cost is the first-token time beyond that of a decode worker which computes the prompt itself."""
    rows = []
    for tokens, rounds in ((16, 15), (64, 11), (256, 7), (1024, 3)):
        times = [[first_token(server, tokens) for server in (local, shared, frames)] for _ in range(rounds)]
        alone, *handed = map(statistics.median, zip(*times, strict=True))
        rows.append((tokens, round(1000 * alone), *(f"{1000 * each:.0f} ({1 - alone / each:+.0%})" for each in handed)))
    table(("prompt tokens", "first token without (ms)", "shared memory (share)", "frames (share)"), *rows)


def mixed(servers):
    runs = {name: traces(server, WORKLOADS["mixed"]) for name, server in servers.items()}
    summaries = {name: summarize(played, Targets()) for name, played in runs.items()}
    rows = [(name, each.gap_p99, each.gap_longest, each.total_time) for name, each in summaries.items()]
    table(("`mixed`", "p99 ITL (s)", "longest ITL (s)", "total time (s)"), *rows)
    PICTURE.parent.mkdir(exist_ok=True)
    plot_itl(runs, PICTURE, one_clock=True)


def main():
    checkpoint = open_checkpoint(Settings(model=SMOL), weights=True)
    always = ("--local-prefill-tokens", 0)
    with contextlib.ExitStack() as stack:
        local, shared, frames = (
            warm(stack.enter_context(Cluster(*NO_SPECULATION, *flags)))
            for flags in (("--prefill", 0), always, (*always, "--kv-transport", "frames"))
        )
        kv_transfer(local, shared, frames)
        frames.stop()
        peer = warm(stack.enter_context(LlamaServer(checkpoint, "f16", 2048)))
        mixed({"Cleave": shared, "Cleave, prefill in the decode worker": local, "llama-server -b 2048": peer})


if __name__ == "__main__":
    main()
