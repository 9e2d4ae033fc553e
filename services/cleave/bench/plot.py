"""A plot of inter-token latency over time, one panel for each run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from cleave.bench.client import Trace
from cleave.bench.figures import inter_token_latencies


def plot_itl(runs: Mapping[str, Sequence[Trace]], path: Path, *, one_clock: bool = False) -> None:
    """The path's suffix chooses the format. Grey bands are unwatched requests waiting for their first token."""
    figure = Figure(figsize=(8, 0.6 + 1.6 * len(runs)), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, sharex=one_clock, sharey=True)[:, 0]
    for panel, (title, traces) in zip(panels, runs.items(), strict=True):
        for trace in traces:
            if trace.arrival.watched:
                panel.plot(
                    trace.chunks[1:],
                    [1000 * itl for itl in inter_token_latencies(trace)],
                    ".",
                    markersize=3,
                    color="tab:blue",
                )
            elif trace.chunks:
                panel.axvspan(trace.sent, trace.chunks[0], color="grey", alpha=0.15, linewidth=0)
        panel.set_title(title, loc="left", fontsize=10, parse_math=False)
        panel.set(yscale="log", ylabel="ITL (ms)")
        panel.grid(axis="y", alpha=0.3)
    panels[-1].set_xlabel("seconds")
    figure.savefig(path, dpi=110)
