"""Times steps of a model shaped like SmolLM2-135M on the tuned kernels, beside the plain Paddle `Ops`.

python -m tests.bench.kernels [--threads N] [--target avx2] [--variants reference 16-bit wint8 wint4] [--cases ...]

With one thread it counts that thread's CPU time, which other processes disturb least.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import paddle
from ml_dtypes import bfloat16

from cleave.ops.base import Attention, KVLayout, Rotary
from cleave.ops.cpu.cores import usable_cores
from cleave.ops.cpu.ops import CpuOps
from cleave.ops.cpu.targets import host_targets
from cleave.ops.reference.ops import ReferenceOps
from cleave.settings import Settings
from tests.ops.maths import batch_of, normal

LAYERS, WIDTH, INNER, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 30, 576, 1536, 9, 3, 64, 49152
LAYOUT = KVLayout.uniform(LAYERS, KV_HEADS, HEAD_SIZE, 16)
BLOCKS = 320
VARIANTS = {
    "reference": {"ops": "reference"},
    "16-bit": {},
    "wint8": {"quantization": "wint8"},
    "wint4": {"quantization": "wint4"},
}
# Sequences, tokens cached for each, and new tokens for each.
CASES = {
    "decode-1": (1, 64, 1),
    "decode-4": (4, 64, 1),
    "decode-16": (16, 160, 1),
    "decode-long": (1, 4096, 1),
    "prefill": (1, 0, 256),
    "prefill-long": (1, 3840, 256),
}


def make_step(ops):
    def matrix(name, outputs, inputs):
        def read():
            return np.resize(normal(0, 1 << 16, dtype=bfloat16, scale=inputs**-0.5), (outputs, inputs))

        return ops.load_matrix(name, read)

    shapes = [((HEADS + 2 * KV_HEADS) * HEAD_SIZE, WIDTH), (WIDTH, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)]
    layers = [[matrix(f"{layer}.{shape}", *shape) for shape in shapes] for layer in range(LAYERS)]
    table, norm = matrix("embed", VOCABULARY, WIDTH), ops.tensors.from_numpy(np.ones(WIDTH))
    attention = Attention(HEADS, KV_HEADS, HEAD_SIZE, 0.125, Rotary(np.geomspace(1, 1e-5, 32, dtype=np.float32)))
    pool = np.resize(normal(1, 1 << 16, dtype=np.float16).view(np.uint8), (BLOCKS, LAYOUT.block_bytes))
    cache = ops.tensors.kv_cache(pool, LAYOUT)

    @ops.capture
    def forward(batch):
        x = ops.embed(table, batch)
        for layer, (qkv, out, gate_up, down) in enumerate(layers):
            mixed = ops.paged_attention(ops.linear(ops.rms_norm(x, norm, 1e-5), qkv), attention, cache, layer, batch)
            x = ops.add(x, ops.linear(mixed, out))
            x = ops.add(x, ops.linear(ops.gate(ops.linear(ops.rms_norm(x, norm, 1e-5), gate_up), "silu"), down))
        return ops.rms_norm(ops.outputs(x, batch), norm, 1e-5)

    return lambda batch: ops.tensors.to_numpy(ops.linear(forward(batch), table))


def make_batch(sequences, cached, new):
    tables = np.array_split(np.random.default_rng(0).permutation(BLOCKS), sequences)
    pieces = [(range(cached + new), table, cached, cached + new) for table in tables]
    return batch_of(*pieces, outputs=range(sequences) if new == 1 else [])


def best_seconds(step, batch, clock, budget):
    times = []
    while len(times) < 2 or sum(times) < budget:
        start = clock()
        step(batch)
        times.append(clock() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores()[0])
    targets = {target.name: target for target in host_targets()}
    parser.add_argument("--target", choices=targets, default=next(iter(targets)))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    flags = parser.parse_args()
    paddle.base.core.set_num_threads(flags.threads)
    clock = time.thread_time if flags.threads == 1 else time.perf_counter

    print(f"Tokens a second on {flags.threads} thread(s) with {flags.target}, and the ratio to {flags.variants[0]}")
    print(" " * 10 + "".join(f"{case:>16}" for case in flags.cases))
    first = {}
    with tempfile.TemporaryDirectory() as folder:
        kernels = Settings().cache_folder / "kernels"
        kernels.mkdir(parents=True, exist_ok=True)
        os.symlink(kernels, Path(folder) / "kernels")
        for variant in flags.variants:
            settings = Settings(cache_dir=folder, threads=flags.threads, **VARIANTS[variant])
            tuned = settings.ops == "tuned"
            step = make_step(
                CpuOps(settings, "bench", targets[flags.target], decodes=True) if tuned else ReferenceOps()
            )
            print(f"{variant:10}", end="")
            for case in flags.cases:
                batch = make_batch(*CASES[case])
                rate = len(batch.positions) / best_seconds(step, batch, clock, flags.seconds)
                print(f"{rate:9.1f} {rate / first.setdefault(case, rate):5.2f}x", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
