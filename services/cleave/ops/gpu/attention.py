"""Launches attention: the write to the cache, the sums over its keys, and their merge."""

import math

import numpy as np

from cleave.ops.base import Attention, Batch, Floats, Ints, Rotary, segments
from cleave.ops.checks import check_attention, check_shape, require
from cleave.ops.device import Launch
from cleave.ops.gpu.attention_plan import KEYS, PARTIAL_QUERIES, QUERIES, RANGE, Planner
from cleave.ops.gpu.driver.arguments import Pointer, cdiv, next_power_of_2
from cleave.ops.gpu.kernels import attention as kernels
from cleave.ops.gpu.kernels.rope import rope_table, write_kv
from cleave.ops.gpu.queue import LaunchQueue, padded
from cleave.ops.gpu.tensors import GpuKVCache, GpuTensor, vector

_PROGRAMS_AT_ONCE = 2  # on one processor, for their registers
_ITEMS_PER_PROGRAM = 4  # aimed at, so that all end at about the same time


def paged_attention(
    queue: LaunchQueue, qkv: GpuTensor, attention: Attention, cache: GpuKVCache, layer: int, batch: Batch
) -> GpuTensor:
    check_attention(qkv, queue.rows(batch), attention, cache.layout, layer)
    rotary = attention.rotary
    cos_sin = queue.once(batch, rotary, lambda: _rope_by_position(queue, rotary, batch)) if rotary else None
    return _attend(queue, qkv, attention, cache, layer, batch, cos_sin, causal=True)


def full_attention(
    queue: LaunchQueue, qkv: GpuTensor, attention: Attention, starts: Ints, angles: Floats | None
) -> GpuTensor:
    """Paged attention without a mask, over a cache that lasts for this call."""
    batch, layout, blocks = segments(starts, attention)
    check_attention(qkv, queue.rows(batch), attention, layout, 0)
    cache, cos_sin = GpuKVCache(queue.device.allocate(blocks * layout.block_bytes), layout), None
    if angles is not None:
        check_shape(angles, len(batch.positions), attention.head_size // 2)
        given = Pointer(queue.device.upload(angles.astype(np.float32)), "fp32")
        cos_sin = _rope_table(
            queue, len(angles), angles.shape[1], 1.0, angles=given, positions=None, axes=None, frequencies=None
        )
    return _attend(queue, qkv, attention, cache, 0, batch, cos_sin, causal=False)


def _attend(
    queue: LaunchQueue,
    qkv: GpuTensor,
    attention: Attention,
    cache: GpuKVCache,
    layer: int,
    batch: Batch,
    cos_sin: Pointer | None,
    *,
    causal: bool,
) -> GpuTensor:
    device, layout, count = queue.device, cache.layout, queue.rows(batch)
    heads, kv_heads, size, rows = attention.heads, attention.kv_heads, attention.head_size, count.rows
    width, group = max(16, next_power_of_2(size)), heads // kv_heads
    source, queries = qkv.stored("bf16"), queue.allocate(rows, heads * size, "fp16")
    shared = {
        "cache": Pointer(cache.memory.part(layer * layout.block_bytes // layout.layers), "fp16"),
        "queries": queries,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "PADDED": width,
        "BLOCK": layout.block_size,
        "BLOCK_PITCH": layout.block_bytes // 2,
    }
    lines = max(1, device.grain // width)
    storing = {
        "qkv": source,
        "slots": queue.numbers(batch, "slots", rows, lambda batch: padded(_slots(batch, cache), rows, -1)),
        "cos_sin": cos_sin,
        "query_norm": vector(attention.query_norm, size),
        "key_norm": vector(attention.key_norm, size),
        "rows": rows,
        "eps": float(attention.norm_eps),
        "INTERLEAVED": bool(causal and attention.rotary and attention.rotary.interleaved),
        "LINES": lines,
    }
    queue.launch(Launch(write_kv, (cdiv(rows * heads, lines) + 2 * cdiv(rows * kv_heads, lines),), shared | storing))

    programs = cdiv(_PROGRAMS_AT_ONCE * device.processors, kv_heads)
    planner = Planner(group, _ITEMS_PER_PROGRAM * programs, causal)
    plan = queue.once(batch, planner, lambda: _LastPlan(planner))
    attending = {
        "tables": queue.numbers(batch, "tables", None, lambda batch: batch.block_tables),
        "items": queue.numbers(batch, (planner, "items"), 8 * (1 + planner.most_items(rows)), lambda b: plan(b)[0]),
        "merges": queue.numbers(batch, (planner, "merges"), 4 * (1 + rows), lambda batch: plan(batch)[1]),
        "scale": attention.scale * math.log2(math.e),
        "bias": None if causal else vector(attention.bias, heads * (2 * attention.reach + 1)),
        "REACH": attention.reach,
        "CAUSAL": causal,
        "QUERIES": QUERIES,
        "KEYS": KEYS,
        "RANGE": RANGE,
        "PADDED_GROUP": next_power_of_2(group),
    }

    def recipe(y: Pointer) -> None:
        partials = queue.allocate(PARTIAL_QUERIES * kv_heads, width + 4, "fp32")
        arguments = shared | attending | {"partials": partials, "y": y}
        grid = kv_heads, max(programs, cdiv(rows * group, QUERIES))
        queue.launch(Launch(kernels.attend, grid, arguments))
        queue.launch(Launch(kernels.merge, (kv_heads, min(rows, 2 * programs)), arguments))

    return GpuTensor(queue, count, heads * size, recipe, "bf16")


class _LastPlan:
    """Plans a batch once for the two tables that come of it."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._last: tuple[Batch, tuple[Ints, Ints]] | None = None

    def __call__(self, batch: Batch) -> tuple[Ints, Ints]:
        if self._last is None or self._last[0] is not batch:
            self._last = batch, self._planner.plan(batch)
        return self._last[1]


def _slots(batch: Batch, cache: GpuKVCache) -> Ints:
    size, starts = cache.layout.block_size, batch.starts
    blocks = batch.block_tables[
        np.repeat(np.arange(len(starts) - 1), starts[1:] - starts[:-1]), batch.positions // size
    ]
    require(blocks.min(initial=0) >= 0 and batch.block_tables.max(initial=-1) < cache.blocks, "No such block.")
    slots: Ints = blocks * size + batch.positions % size
    return slots


def _rope_by_position(queue: LaunchQueue, rotary: Rotary, batch: Batch) -> Pointer:
    rows, pairs = queue.rows(batch).rows, len(rotary.frequencies)

    def fill(batch: Batch) -> Ints:
        own = batch.rotary_positions
        return padded(np.repeat(batch.positions[:, None], 3, axis=1) if own is None else own.T, rows, 0)

    axes = np.zeros(pairs, np.int32) if rotary.axes is None else rotary.axes.astype(np.int32)
    return _rope_table(
        queue,
        rows,
        pairs,
        float(rotary.scale),
        angles=None,
        positions=queue.numbers(batch, "positions", 3 * rows, fill),
        axes=Pointer(queue.device.upload(axes), "i32"),
        frequencies=Pointer(queue.device.upload(rotary.frequencies.astype(np.float32)), "fp32"),
    )


def _rope_table(queue: LaunchQueue, rows: int, pairs: int, scale: float, **sources: Pointer | None) -> Pointer:
    cos_sin, width = queue.allocate(rows, 2 * pairs, "fp32"), next_power_of_2(pairs)
    together = max(1, queue.device.grain // 4 // width)
    arguments = {"cos_sin": cos_sin, "rows": rows, "scale": scale, "PAIRS": pairs, "ROWS": together, "PADDED": width}
    queue.launch(Launch(rope_table, (cdiv(rows, together),), arguments | sources))
    return cos_sin
