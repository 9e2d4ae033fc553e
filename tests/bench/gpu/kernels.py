"""Products against cuBLAS, and attention against `scaled_dot_product_attention`, both through torch."""

from contextlib import nullcontext

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from cleave.ops.base import Attention, KVLayout
from cleave.ops.gpu.attention import paged_attention
from cleave.ops.gpu.matmul import LazyMatmul
from cleave.ops.gpu.queue import GridRows
from cleave.ops.gpu.tensors import GpuKVCache, GpuTensor
from tests.bench.gpu.shapes import LLAMA, SHAPES, normal, random_matrix
from tests.bench.gpu.timing import Noted, in_turns, of_launches, of_torch
from tests.bench.measure import table
from tests.ops.maths import batch_of

SPREAD = 256 << 20  # bytes that a replay goes through, at least: several times the L2 cache
ROWS = (1, 16, 64, 256, 1024, 4096)
# Sequences, the new tokens of each, and its length with them.
STEPS = ((1, 1, 1024), (1, 1, 4096), (1, 1, 32_768), (16, 1, 2048), (64, 1, 2048), (1, 1024, 1024), (1, 4096, 4096))


def random(*shape, deviation=1.0):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * deviation


def products(device):
    config = SHAPES[LLAMA]
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    qkv = (config["num_attention_heads"] + 2 * config["num_key_value_heads"]) * config["head_dim"]
    layer = {"qkv": (qkv, hidden), "out": (hidden, hidden), "gate, up": (2 * inner, hidden), "down": (hidden, inner)}
    times = np.array([_product(device, *shape) for shape in layer.values()])  # [matrices, rows, ours and theirs]
    ratios, sums = times[..., 0] / times[..., 1], times.sum(axis=0)
    lines = zip(ROWS, *ratios, sums[:, 0] / sums[:, 1], *(sums.T * 1e6).round().astype(int), strict=True)
    print(f"Time of the products of a layer of {LLAMA} over cuBLAS's, bfloat16 in and out:")
    table(("GpuTensor", *layer, "All four", "Cleave (µs)", "cuBLAS (µs)"), *lines)


def _product(device, outputs, inputs):
    copies = 1 + SPREAD // (2 * outputs * inputs)
    ours = [random_matrix(device, str(index), 1, outputs, inputs) for index in range(copies)]
    theirs = [random(outputs, inputs, deviation=inputs**-0.5) for _ in range(copies)]

    def seconds(rows):
        work, given = Noted(device), random(rows, inputs)
        x = GpuTensor.holding(work, GridRows(rows), inputs, normal(device, 0, rows * inputs, "bf16"))
        y = work.allocate(rows, outputs, "bf16")
        for matrix in ours:
            LazyMatmul(work, x, matrix, None)(y)
        both = in_turns(of_launches(device, work.launches), of_torch(lambda: [linear(given, each) for each in theirs]))
        return [each / copies for each in both]

    return [seconds(rows) for rows in ROWS]


def attention(device):
    print(f"Attention of a layer of {LLAMA}. Cleave reads scattered blocks, and torch whole tensors:")
    header = "Sequences", "New tokens", "Length", "Cleave (µs)", "torch (µs)", "Ratio", "Its flash kernel (µs)", "Ratio"
    table(header, *(_attend(device, *step) for step in STEPS))


def _attend(device, sequences, new, length):
    heads, kv_heads, size = (SHAPES[LLAMA][key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    layers, blocks = max(2, SPREAD // (4 * sequences * length * kv_heads * size)), sequences * length // 16
    layout, work = KVLayout.uniform(layers, kv_heads, size, 16), Noted(device)
    cache = GpuKVCache(normal(device, 0, blocks * layout.block_bytes // 2, "fp16").buffer, layout)
    tables = np.random.default_rng(0).permutation(blocks).reshape(sequences, -1)
    batch = batch_of(*((np.zeros(length), table, length - new, length) for table in tables))
    rows, width = sequences * new, (heads + 2 * kv_heads) * size
    qkv, launches = GpuTensor.holding(work, GridRows(rows), width, normal(device, 1, rows * width, "bf16")), []
    for layer in range(layers):
        y = paged_attention(work, qkv, Attention(heads, kv_heads, size, size**-0.5), cache, layer, batch)
        device.main.launch(work.launches.pop())  # the write to the cache, which torch is not asked for either
        y.stored()
        launches, work.launches = launches + work.launches, []

    queries = random(sequences, heads, new, size)
    pairs = [[random(sequences, kv_heads, length, size) for _ in range(2)] for _ in range(layers)]

    def peer(choice):
        with choice:
            flags = {"is_causal": new > 1, "enable_gqa": True}
            return of_torch(lambda: [scaled_dot_product_attention(queries, *pair, **flags) for pair in pairs])

    times = in_turns(of_launches(device, launches), peer(nullcontext()), peer(sdpa_kernel(SDPBackend.FLASH_ATTENTION)))
    ours, chosen, flash = (each / layers * 1e6 for each in times)
    return sequences, new, length, ours, chosen, ours / chosen, flash, ours / flash
