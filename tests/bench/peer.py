"""Cleave against llama-server, on the same cores and weights of the same width."""

import argparse
import contextlib
import functools

from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from tests.bench.llama import LlamaServer
from tests.bench.measure import NO_SPECULATION, bandwidth, figures, median, table, take_turns, warm
from tests.cluster.launch import SMOL, Cluster

# For each workload: a label, the figure, and whether more is better.
FIGURES = {
    "single": [("tokens/s", "tokens_per_second", True)],
    "batch": [("tokens/s", "tokens_per_second", True)],
    "mixed": [
        ("p99 ITL (s)", "gap_p99", False),
        ("longest ITL (s)", "gap_longest", False),
        ("total time (s)", "total_time", False),
    ],
    "long": [("TTFT (s)", "first_token_median", False), ("tokens/s after", "decode_tokens_per_second", True)],
}


def share_of_bandwidth(cleave, weight_bytes, rounds):
    """The limit drifts, so it is measured before and after each reply, and the higher counts."""
    for _ in range(rounds):
        before, read = bandwidth(), figures(cleave, "single").decode_tokens_per_second * weight_bytes
        limit = max(before, bandwidth())
        print(f"`single` reads weights at {read / 1e9:.1f} GB/s, {read / limit:.0%} of {limit / 1e9:.1f} GB/s.")


def compare(model, workloads, rounds, batches, *, eight_bits=False):
    checkpoint = open_checkpoint(Settings(model=model), weights=True)
    flags = ("--max-model-len", 8192, *NO_SPECULATION, *(("--quantization", "wint8") if eight_bits else ()))
    rows = []
    with contextlib.ExitStack() as stack:
        cleave = warm(stack.enter_context(Cluster(*flags, model=model)))

        @functools.cache
        def peer(batch, slots):
            return warm(stack.enter_context(LlamaServer(checkpoint, "Q8_0" if eight_bits else "f16", batch, slots)))

        for workload in workloads:
            slots = 4 if workload == "long" else 16  # a sixteenth of the context would not hold its prompt
            servers = {"Cleave": cleave} | {f"llama-server -b {batch}": peer(batch, slots) for batch in batches}
            runs = take_turns(servers, workload, rounds if workload in ("single", "batch") else 1)
            if workload == "single" and not eight_bits:
                share_of_bandwidth(cleave, checkpoint.weight_bytes, rounds)
            for label, figure, more_is_better in FIGURES[workload]:
                ours, *theirs = (median(each, figure) for each in runs.values())
                lead = ours / max(theirs) if more_is_better else min(theirs) / ours
                rows.append((f"`{workload}`, {label}", ours, *theirs, lead))
    table((f"{model}, {'8' if eight_bits else '16'} bits", *servers, "Cleave's lead"), *rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--workloads", nargs="+", default=list(FIGURES), choices=list(FIGURES))
    parser.add_argument("--rounds", type=int, default=3, help="of single and batch; the median counts")
    parser.add_argument("--batches", nargs="+", type=int, default=[2048, 64], help="llama-server's -b")
    parser.add_argument("--eight-bits", action="store_true", help="wint8 against Q8_0")
    given = parser.parse_args()
    compare(given.model, given.workloads, given.rounds, given.batches, eight_bits=given.eight_bits)


if __name__ == "__main__":
    main()
