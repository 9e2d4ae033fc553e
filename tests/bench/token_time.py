"""Where the time of one stream's token goes: the model's step by itself, and the CPU time of all around it."""

import statistics
import time
from collections import Counter

import psutil

from cleave.bench.figures import inter_token_latencies
from cleave.bench.workloads import Arrival
from cleave.checkpoint.source import open_checkpoint
from cleave.models.loading import load_model
from cleave.ops.cpu.cores import usable_cores
from cleave.resources.backend import make_ops
from cleave.settings import Settings
from tests.bench.measure import NO_SPECULATION, bandwidth, table, traces, warm
from tests.cluster.launch import SMOL, Cluster
from tests.ops.maths import batch_of, dirty_pool

TOKENS, ROUNDS = 96, 7


def bare_step(settings, checkpoint):
    """Times the steps of a reply without an engine."""
    ops = make_ops(settings, checkpoint.key, role="offline")
    model = load_model(checkpoint, ops, settings)
    cache = ops.tensors.kv_cache(dirty_pool(model.layout, TOKENS), model.layout)
    batches = [batch_of((range(TOKENS), range(TOKENS), position, position + 1)) for position in range(TOKENS)]

    def seconds():
        began = time.perf_counter()
        for batch in batches:
            model.logits(model.forward(batch, cache))
        return (time.perf_counter() - began) / TOKENS

    return seconds


def thread_times(processes):
    return {
        (name, thread.id): thread.user_time + thread.system_time
        for name, process in processes.items()
        for thread in process.threads()
    }


def main():
    settings = Settings(model=SMOL)
    checkpoint = open_checkpoint(settings, weights=True)
    bare, rounds, spent = bare_step(settings, checkpoint), [], Counter()
    with Cluster(*NO_SPECULATION) as cluster:
        processes = {member["role"]: psutil.Process(member["pid"]) for member in warm(cluster).members()}
        processes["load generator"] = psutil.Process()
        for _ in range(ROUNDS):
            before = thread_times(processes)
            (trace,) = traces(cluster, [Arrival(0, 1, TOKENS)])
            spent.update({key: value - before.get(key, 0) for key, value in thread_times(processes).items()})
            rounds.append(
                (checkpoint.weight_bytes / bandwidth(), bare(), statistics.mean(inter_token_latencies(trace)))
            )
    labels = "reading the weights at the memory's limit", "the model's step by itself", "a token through the cluster"
    rows = list(zip(labels, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    around = spent.most_common()[usable_cores()[0] :]  # all but the threads that run the step
    for name in processes:
        seconds = sum(value for (owner, _), value in around if owner == name) / (TOKENS * ROUNDS)
        rows.append((f"CPU time beside the step: {name}", seconds))
    table(("for each token", "ms"), *((label, 1000 * seconds) for label, seconds in rows))


if __name__ == "__main__":
    main()
