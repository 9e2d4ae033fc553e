"""Launches attention: the write to the cache, the sums over its keys, and their merge."""

import math

import numpy as np

from cleave.ops.base import Attention, Batch, Floats, Ints, KVLayout, Rotary, require, segments
from cleave.ops.device import Launch
from cleave.ops.gpu.attention_plan import KEYS, PARTIAL_QUERIES, QUERIES, RANGE, Planner
from cleave.ops.gpu.driver.arguments import Pointer, cdiv, next_power_of_2
from cleave.ops.gpu.kernels import attention as kernels
from cleave.ops.gpu.kernels.rope import store, turn
from cleave.ops.gpu.queue import LaunchQueue, padded
from cleave.ops.gpu.tensors import GpuKVCache, GpuTensor, check, vector

_PAGE = 16  # tokens in a block of an encoder's passing cache
_PROGRAMS_AT_ONCE = 2  # on one processor, for their registers
_ITEMS_PER_PROGRAM = 4  # aimed at, so that all end at about the same time


def paged_attention(
    work: LaunchQueue, qkv: GpuTensor, attention: Attention, cache: GpuKVCache, layer: int, batch: Batch
) -> GpuTensor:
    layout, rotary = cache.layout, attention.rotary
    require((layout.kv_heads, layout.head_size) == (attention.kv_heads, attention.head_size), "Heads differ.")
    require(0 <= layer < layout.layers, f"The KV cache has no layer {layer}.")
    turns = work.once(batch, rotary, lambda: _turns_by_position(work, rotary, batch)) if rotary else None
    return _attend(work, qkv, attention, cache, layer, batch, turns, bool(rotary and rotary.interleaved), causal=True)


def full_attention(
    work: LaunchQueue, qkv: GpuTensor, attention: Attention, starts: Ints, angles: Floats | None
) -> GpuTensor:
    """Paged attention without a mask, over a cache that lasts for this call."""
    batch, blocks = segments(starts, _PAGE)
    layout = KVLayout(1, attention.kv_heads, attention.head_size, _PAGE)
    cache, turns = GpuKVCache(work.device.allocate(blocks * layout.block_bytes), layout), None
    if angles is not None:
        require(angles.shape == (len(batch.positions), attention.head_size // 2), "The angles do not fit the heads.")
        given = Pointer(work.device.upload(angles.astype(np.float32)), "fp32")
        turns = _turns(
            work, len(angles), angles.shape[1], 1.0, angles=given, positions=None, axes=None, frequencies=None
        )
    return _attend(work, qkv, attention, cache, 0, batch, turns, interleaved=False, causal=False)


def _attend(
    work: LaunchQueue,
    qkv: GpuTensor,
    attention: Attention,
    cache: GpuKVCache,
    layer: int,
    batch: Batch,
    turns: Pointer | None,
    interleaved: bool,
    *,
    causal: bool,
) -> GpuTensor:
    device, layout, count = work.device, cache.layout, work.rows(batch)
    heads, kv_heads, size, rows = attention.heads, attention.kv_heads, attention.head_size, count.rows
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads.")
    check(qkv, count, (heads + 2 * kv_heads) * size)
    width, group = max(16, next_power_of_2(size)), heads // kv_heads
    source, queries = qkv.stored("bf16"), work.allocate(rows, heads * size, "fp16")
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
        "slots": work.numbers(batch, "slots", rows, lambda batch: padded(_slots(batch, cache), rows, -1)),
        "turns": turns,
        "query_norm": vector(attention.query_norm, size),
        "key_norm": vector(attention.key_norm, size),
        "rows": rows,
        "eps": float(attention.norm_eps),
        "INTERLEAVED": interleaved,
        "LINES": lines,
    }
    work.launch(Launch(store, (cdiv(rows * heads, lines) + 2 * cdiv(rows * kv_heads, lines),), shared | storing))

    programs = cdiv(_PROGRAMS_AT_ONCE * device.processors, kv_heads)
    planner = Planner(group, _ITEMS_PER_PROGRAM * programs, causal)
    plan = work.once(batch, planner, lambda: _LastPlan(planner))
    attending = {
        "tables": work.numbers(batch, "tables", None, lambda batch: batch.block_tables),
        "items": work.numbers(batch, (planner, "items"), 8 * (1 + planner.most_items(rows)), lambda b: plan(b)[0]),
        "merges": work.numbers(batch, (planner, "merges"), 4 * (1 + rows), lambda batch: plan(batch)[1]),
        "scale": attention.scale * math.log2(math.e),
        "CAUSAL": causal,
        "QUERIES": QUERIES,
        "KEYS": KEYS,
        "RANGE": RANGE,
        "PADDED_GROUP": next_power_of_2(group),
    }

    def recipe(y: Pointer) -> None:
        partials = work.allocate(PARTIAL_QUERIES * kv_heads, width + 4, "fp32")
        arguments = shared | attending | {"partials": partials, "y": y}
        grid = kv_heads, max(programs, cdiv(rows * group, QUERIES))
        work.launch(Launch(kernels.attend, grid, arguments))
        work.launch(Launch(kernels.merge, (kv_heads, min(rows, 2 * programs)), arguments))

    return GpuTensor(work, count, heads * size, recipe, "bf16")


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


def _turns_by_position(work: LaunchQueue, rotary: Rotary, batch: Batch) -> Pointer:
    rows, pairs = work.rows(batch).rows, len(rotary.frequencies)

    def fill(batch: Batch) -> Ints:
        own = batch.rotary_positions
        return padded(np.repeat(batch.positions[:, None], 3, axis=1) if own is None else own.T, rows, 0)

    axes = np.zeros(pairs, np.int32) if rotary.axes is None else rotary.axes.astype(np.int32)
    require(len(axes) == pairs and set(axes) <= {0, 1, 2}, "Each pair needs one of three axes.")
    return _turns(
        work,
        rows,
        pairs,
        float(rotary.scale),
        angles=None,
        positions=work.numbers(batch, "positions", 3 * rows, fill),
        axes=Pointer(work.device.upload(axes), "i32"),
        frequencies=Pointer(work.device.upload(rotary.frequencies.astype(np.float32)), "fp32"),
    )


def _turns(work: LaunchQueue, rows: int, pairs: int, scale: float, **sources: Pointer | None) -> Pointer:
    turns, width = work.allocate(rows, 2 * pairs, "fp32"), next_power_of_2(pairs)
    together = max(1, work.device.grain // 4 // width)
    arguments = {"turns": turns, "rows": rows, "scale": scale, "PAIRS": pairs, "ROWS": together, "PADDED": width}
    work.launch(Launch(turn, (cdiv(rows, together),), arguments | sources))
    return turns
