"""A long prompt's TTFT when it is computed, and when a restarted cluster reads it from --kv-disk-dir."""

import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.bench.measure import NO_SPECULATION, table, warm
from tests.cluster.launch import Cluster

TOKENS, ROUNDS = 4096, 3
PROMPTS = [random.Random(seed).choices(range(100, 40000), k=TOKENS) for seed in range(ROUNDS)]


def ask(cluster, prompt):
    """The TTFT, and each token's logprobs."""
    began, ttft, logprobs = time.perf_counter(), None, []
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 5, "stream": True, "ignore_eos": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                ttft = ttft or time.perf_counter() - began
                logprobs += (json.loads(line[6:])["choices"][0]["logprobs"] or {}).get("top_logprobs", [])
    assert len(logprobs) == 8
    return ttft, logprobs


def leave_page_cache(folder):
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(*flags):
    with Cluster(*NO_SPECULATION, *flags) as cluster:
        warm(cluster)
        return zip(*(ask(cluster, prompt) for prompt in PROMPTS), strict=True)


def main():
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be in memory
        disk = "--kv-disk-dir", folder
        runs = {"computed": run(), "computed and written": run(*disk), "from the page cache": run(*disk)}
        leave_page_cache(Path(folder))
        runs["from disk"] = run(*disk)
    ttfts, logprobs = zip(*runs.values(), strict=True)
    assert all(each == logprobs[0] for each in logprobs)
    medians = list(map(statistics.median, ttfts))
    rows = [
        (name, median, min(each), max(each), medians[0] / median)
        for name, median, each in zip(runs, medians, ttfts, strict=True)
    ]
    table((f"{TOKENS} tokens", "median TTFT (s)", "least", "most", "times shorter"), *rows)


if __name__ == "__main__":
    main()
