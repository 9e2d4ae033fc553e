"""The whole cluster: its start, its memory, and the tuned kernels against plain Paddle."""

import time

import psutil

from tests.bench.measure import NO_SPECULATION, median, table, take_turns, warm
from tests.cluster.launch import Cluster


def memory_beside_pools(cluster):
    """PSS in bytes. The KV pools are the only memfds."""
    launcher = psutil.Process(cluster.process.pid)
    regions = [region for process in (launcher, *launcher.children()) for region in process.memory_maps()]
    return sum(region.pss for region in regions if "memfd:" not in region.path)


def main():
    with Cluster():
        pass  # a first start compiles kernels and packs weights
    began = time.monotonic()
    with Cluster(*NO_SPECULATION) as tuned:
        print(f"A second start is ready in {time.monotonic() - began:.1f} s.")
        take_turns({"tuned": warm(tuned)}, "batch", 1)
        print(f"After `batch` it holds {memory_beside_pools(tuned) / 1e9:.2f} GB (PSS) beside its KV pools.")
        with Cluster(*NO_SPECULATION, "--ops", "reference") as plain:
            rows = []
            for workload in ("single", "batch"):
                runs = take_turns({"tuned": tuned, "plain": warm(plain)}, workload, 1)
                ours, theirs = (median(each, "tokens_per_second") for each in runs.values())
                rows.append((workload, ours, theirs, ours / theirs))
    table(("tokens/s", "tuned", "plain Paddle", "ratio"), *rows)


if __name__ == "__main__":
    main()
