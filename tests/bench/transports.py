"""What a gigabyte of KV costs each transport: two processes on loopback, with all their threads and kernel time."""

import statistics
import sys
import time

import uvloop

from cleave.kv.host import HostMemory
from cleave.kv.receiver import KVReceiver
from cleave.ops.base import KVLayout
from cleave.settings import Settings
from tests.bench.measure import table
from tests.kv.ends import FarSender, random_pool

LAYOUTS = {"SmolLM2-135M": KVLayout.uniform(30, 3, 64, 16), "Llama-3.1-8B": KVLayout.uniform(32, 8, 128, 16)}
TOKENS, ROUNDS = 4096, 7


async def measure(layout, transport):
    """Medians: CPU-seconds a GB at the sender, at the receiver and at both, and GB a second."""
    settings = Settings(cluster_secret="the secret of this benchmark", kv_transport=transport)
    count, rounds = TOKENS // layout.block_size, []
    gigabytes = count * layout.block_bytes / 1e9
    with FarSender(settings, layout, count) as sender:
        receiver = KVReceiver(settings, memory := HostMemory(layout, count, shared=False))
        for _ in range(1 + ROUNDS):  # the first connects, and touches the pool's pages
            began, cpu = time.perf_counter(), time.process_time()
            there = await sender.send(receiver, range(count), range(count)[::-1]) / gigabytes
            here = (time.process_time() - cpu) / gigabytes
            rounds.append((there, here, there + here, gigabytes / (time.perf_counter() - began)))
        assert (memory.own[::-1] == random_pool(layout, count)).all()
        await receiver.close()
    return map(statistics.median, zip(*rounds[1:], strict=True))


if __name__ == "__main__":
    names = {"frames": "encrypted frames", "auto": "shared memory", "nixl": "NIXL"}
    table(
        (f"{TOKENS} tokens of", "by", "sender (CPU-s/GB)", "receiver", "both", "GB/s"),
        *(
            (model, names[transport], *uvloop.run(measure(layout, transport)))
            for model, layout in LAYOUTS.items()
            for transport in sys.argv[1:] or ("frames", "auto")
        ),
    )
