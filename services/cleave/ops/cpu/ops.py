"""`Ops` as kernel instructions: each call is run at once, or recorded when a forward pass is being captured."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from cleave.errors import StartupError
from cleave.ops.base import (
    Attention,
    Batch,
    Elementwise,
    Floats,
    Forward,
    Ints,
    KVLayout,
    Lora,
    LowRank,
    Ops,
    Read,
    Rotary,
    Routing,
    Tensor,
    segments,
)
from cleave.ops.checks import check_attention, check_experts, check_rows, check_shape, elementwise_width, require
from cleave.ops.cpu import exchanges
from cleave.ops.cpu import instructions as op
from cleave.ops.cpu.adapters import pack_adapter
from cleave.ops.cpu.library import COMPILER, load_kernels
from cleave.ops.cpu.memory import CpuTensor, CpuTensors, Region, RowCount
from cleave.ops.cpu.program import Program
from cleave.ops.cpu.targets import Target
from cleave.ops.cpu.team import Team
from cleave.ops.cpu.weights import Packed, WeightStore
from cleave.ops.group import Group
from cleave.settings import Settings

LEAST_CAPACITY = 256  # rows; buffers take memory only as far as batches fill them
PLAN_WORDS = 3  # at the head of a plan
PARTIAL_FLOATS = 1 << 20  # room for attention that is dealt out by ranges


class CpuOps(Ops):
    def __init__(
        self, settings: Settings, model_key: str, target: Target, *, decodes: bool, group: Group | None = None
    ) -> None:
        self.variant = f"tuned-{target.architecture}-{COMPILER}"
        self.tensors = CpuTensors()
        self.group = group
        folder = settings.cache_folder
        self._weights = WeightStore(folder, model_key, settings.quantization)
        self._cache_limit = settings.max_cache_dir_bytes
        self._team = self._weights.with_room(
            lambda: Team(load_kernels(folder, target), folder, settings.threads, decodes=decodes)
        )
        self._lock = threading.RLock()
        self._open: Program | None = None  # the one that operations are added to

    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Packed:
        return self._weights.load(name, 1, lambda _: read(), exact=exact)

    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Packed:
        return self._weights.load(name, count, read)

    def load_adapter(self, layers: Sequence[Sequence[LowRank]]) -> Region:
        return pack_adapter(layers)

    def finish_loading(self) -> None:
        self._weights.trim(self._cache_limit)

    def capture(self, forward: Forward) -> Forward:
        recorded: tuple[Program, CpuTensor, int] | None = None

        def replay(batch: Batch) -> Tensor:
            nonlocal recorded
            with self._lock:
                rows = len(batch.positions)
                if recorded is None or rows > recorded[2]:
                    capacity = max(LEAST_CAPACITY, 1 << (rows - 1).bit_length())
                    with self._program(capacity) as program:
                        recorded = program, cast(CpuTensor, forward(batch)), capacity
                program, result, _ = recorded
                program.run(self._team, batch)
                return CpuTensor(result.memory, RowCount.exactly(result.count.read()), result.row_shape)

        return replay

    def embed(self, table: Any, batch: Batch, scale: float = 1.0) -> CpuTensor:
        with self._program() as program:
            program.bounds.vocabulary = min(program.bounds.vocabulary, table.outputs)
            program.bounds.embedding_width = table.inputs
            y = program.buffer(program.rows(batch), table.inputs)
            program.emit(op.Embed(program.place(batch), table.memory, table.form, table.inputs, scale, y.memory))
        return y

    def outputs(self, x: Any, batch: Batch) -> CpuTensor:
        with self._program() as program:
            check_rows(x, program.rows(batch), x.width)
            y = program.buffer(program.output_rows(batch), x.width)
            program.emit(op.Select(y.count.word, program.place(batch), x.memory, x.width, y.memory))
        return y

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> CpuTensor:
        with self._program() as program:
            return _matmul(program, x, weight, x.count, x.count.word, bias=_vector(bias, weight.outputs))

    def lora_linear(self, x: Any, weight: Any, bias: Tensor | None, lora: Lora, batch: Batch) -> CpuTensor:
        with self._program() as program:
            check_rows(x, program.rows(batch), weight.inputs)
            program.bounds.adapters, place = lora.slots, program.place(batch)
            y, hidden = self.linear(x, weight, bias), program.buffer(x.count, lora.rank)
            program.emit(op.Shrink(place, lora.layer, x.memory, x.width, hidden.memory, lora.rank))
            program.emit(op.Expand(place, lora.layer, hidden.memory, lora.rank, y.memory, y.width))
        return y

    def gather(self, x: Any, width: int) -> Any:
        if (group := self.group) is None:
            return x
        require(width <= group.size * x.width, f"{group.size} shards of {x.width} numbers do not make {width}.")
        with self._program() as program:
            stacked, y = program.buffer(x.count, group.size * x.width), program.buffer(x.count, width)
            program.call(partial(exchanges.gather, group, x.count, x.memory, x.width, stacked.memory, y.memory, width))
        return y

    def elementwise(
        self, function: Elementwise, x: Any, y: Any = None, scalar: float = 1.0, *, halves: bool = False
    ) -> CpuTensor:
        width = elementwise_width(x, y, halves)
        other = x.memory._replace(address=x.memory.address + 4 * width) if halves else y and y.memory
        with self._program() as program:
            result, number = program.buffer(x.count, width), op.FUNCTIONS.index(function)
            program.emit(op.Apply(x.count.word, number, x.memory, other, x.width, scalar, width, result.memory))
        return result

    def norm(self, x: Any, weight: Tensor, bias: Tensor | None, eps: float) -> CpuTensor:
        with self._program() as program:
            y = program.buffer(x.count, x.width)
            vectors = _vector(weight, x.width), _vector(bias, x.width)
            program.emit(op.Norm(x.count.word, x.width, x.memory, *vectors, eps, y.memory))
        return y

    def paged_attention(self, qkv: Any, attention: Attention, cache: Any, layer: int, batch: Batch) -> CpuTensor:
        with self._program() as program:
            check_attention(qkv, program.rows(batch), attention, cache.layout, layer)
            program.bounds.blocks = cache.blocks.shape[0]
            pages = _pages(program, batch, attention, Region.of(cache.blocks), cache.layout, layer, element_bytes=2)
            cos_sin = _rope_table(program, attention.rotary, batch) if attention.rotary else None
            return _attend(program, qkv, attention, pages, cos_sin, causal=True)

    def full_attention(self, qkv: Any, attention: Attention, starts: Ints, angles: Floats | None = None) -> CpuTensor:
        """Paged attention without a mask, over float32 pages that last for this call."""
        with self._program() as program:
            if program.capacity is not None:
                raise TypeError("Full attention cannot be captured.")
            batch, layout, blocks = segments(starts, attention)
            rows, pairs, cos_sin = program.rows(batch), attention.head_size // 2, None
            check_attention(qkv, rows, attention, layout, 0)
            if angles is not None:
                check_shape(angles, rows.most, pairs)
                cos_sin = program.buffer(rows, 2 * pairs)
                given = Region.holding(angles, np.float32)
                program.emit(op.RopeTable(program.place(batch), pairs, given, None, None, 1.0, cos_sin.memory))
            program.bounds.blocks, memory = blocks, Region.allocate(blocks * layout.block_bytes // 2)
            pages = _pages(program, batch, attention, memory, layout, 0, element_bytes=4)
            return _attend(program, qkv, attention, pages, cos_sin, causal=False)

    def experts(
        self,
        x: Any,
        router_logits: Any,
        routing: Routing,
        gate_up: Any,
        down: Any,
        batch: Batch | None = None,
        lora: Lora | None = None,
    ) -> CpuTensor:
        experts, top_k, rows, held = router_logits.width, routing.top_k, x.count, routing.held
        check_experts(x, router_logits, routing, gate_up, down)
        require(experts < op.SCRATCH_FLOATS - op.LANES, f"{experts} experts are too many.")

        def adapted(y: CpuTensor, inputs: CpuTensor, layer: int) -> CpuTensor:
            if lora is not None:
                assert batch is not None
                require(lora.rank <= op.SCRATCH_FLOATS, f"An expert's update cannot have the rank {lora.rank}.")
                check_rows(x, program.rows(batch), x.width)
                program.bounds.adapters = lora.slots
                routes = held.start if held else 0, down.count, top_k, chosen.memory, ends.memory
                tensors = inputs is x, inputs.memory, inputs.width, y.memory, y.width
                program.emit(op.ExpertLora(program.place(batch), lora.layer + layer, *routes, *tensors))
            return y

        def run_experts(slots: RowCount, ends: CpuTensor, sources: CpuTensor) -> CpuTensor:
            """Each slot's expert on its row."""
            both = adapted(_matmul(program, x, gate_up, slots, ends.memory, sources=sources.memory), x, 0)
            hidden: Any = self.gate(both, "silu")
            hidden = hidden if held else self.gather(hidden, down.inputs)
            return adapted(_matmul(program, hidden, down, slots, ends.memory), hidden, down.count)

        with self._program() as program:
            serves: Any = routing.serves
            place = None
            if serves is not None:
                assert batch is not None
                check_rows(x, program.rows(batch), x.width)
                program.bounds.vocabulary = min(program.bounds.vocabulary, serves.count.most)
                place, serves = program.place(batch), serves.memory
            chosen, scales, sources = (program.buffer(rows, top_k) for _ in range(3))
            ends = program.words(experts)
            choice = (experts, top_k, routing.normalize, _vector(routing.selection_bias, experts), serves, place)
            program.emit(op.MoeRoute(rows.word, router_logits.memory, *choice, chosen.memory, scales.memory))
            program.emit(op.MoeSort(rows.word, experts, top_k, chosen.memory, ends.memory, sources.memory))

            slots = RowCount(ends.memory.word(experts - 1), rows.most * top_k)
            if held is None:
                parts = run_experts(slots, ends, sources)
            else:
                assert self.group is not None
                own_ends, own_sources = program.words(len(held)), program.buffer(rows, top_k)
                places = ends.memory, sources.memory, own_ends.memory, own_sources.memory
                program.call(partial(exchanges.take_slots, held, *places))
                own_slots = RowCount(own_ends.memory.word(len(held) - 1), slots.most)
                own = run_experts(own_slots, own_ends, own_sources)
                parts = program.buffer(slots, own.width)
                merged = ends.memory, slots, own.memory, parts.memory, own.width
                program.call(partial(exchanges.merge_slots, self.group, held, *merged))
            y = program.buffer(rows, down.outputs)
            program.emit(op.MoeCombine(rows.word, top_k, chosen.memory, scales.memory, parts.memory, y.width, y.memory))
            return y if held else self.gather(y, x.width)

    @contextmanager
    def _program(self, capacity: int | None = None) -> Iterator[Program]:
        """The open program, or else a new one, which runs at the end unless it is a capture's."""
        with self._lock:
            if self._open:
                yield self._open
                return
            self._open = program = Program(capacity)
            try:
                yield program
            finally:
                self._open = None
            if capacity is None:
                program.run(self._team)


def _vector(tensor: Any, width: int) -> Region | None:
    if tensor is None:
        return None
    check_shape(tensor, width)
    memory: Region = tensor.memory
    return memory


def _matmul(
    program: Program,
    x: CpuTensor,
    weight: Packed,
    rows: RowCount,
    ends: Region,
    *,
    sources: Region | None = None,
    bias: Region | None = None,
) -> CpuTensor:
    check_rows(x, x.count, weight.inputs)
    slabs = -(-weight.inputs // op.SLAB)
    plan = program.words(PLAN_WORDS + 3 * (weight.count + rows.most // op.BAND))
    tiles, y = program.buffer(rows, slabs * op.SLAB), program.buffer(rows, weight.outputs)
    program.emit(op.Pack(ends, weight.count, sources, x.memory, x.width, weight.form, plan.memory, tiles.memory))
    program.emit(
        op.Matmul(plan.memory, tiles.memory, weight.memory, weight.count, weight.form, slabs, y.width, bias, y.memory)
    )
    return y


def _rope_table(program: Program, rotary: Rotary, batch: Batch) -> CpuTensor:
    if rotary not in program.cos_sin:
        pairs, axes = len(rotary.frequencies), None if rotary.axes is None else Region.holding(rotary.axes, np.int32)
        program.cos_sin[rotary] = y = program.buffer(program.rows(batch), 2 * pairs)
        frequencies = Region.holding(rotary.frequencies, np.float32)
        program.emit(op.RopeTable(program.place(batch), pairs, None, frequencies, axes, rotary.scale, y.memory))
    return program.cos_sin[rotary]


def _pages(
    program: Program, batch: Batch, shape: Attention, memory: Region, layout: KVLayout, layer: int, element_bytes: int
) -> op.Pages:
    shift, block_bytes = layout.block_size.bit_length() - 1, layout.block_bytes // 2 * element_bytes
    require(layout.block_size == 1 << shift >= op.PAGE, f"A block cannot hold {layout.block_size} tokens.")
    program.bounds.block_size = layout.block_size
    where = program.place(batch), memory, layer * block_bytes // layout.layers, block_bytes, shift
    return op.Pages(*where, element_bytes, shape.heads, shape.kv_heads, shape.head_size)


def _attend(
    program: Program, qkv: CpuTensor, attention: Attention, pages: op.Pages, cos_sin: CpuTensor | None, *, causal: bool
) -> CpuTensor:
    heads, kv_heads, size, rows = attention.heads, attention.kv_heads, attention.head_size, qkv.count
    if size > op.MAX_HEAD_SIZE:
        raise StartupError(f"The tuned kernels take heads of at most {op.MAX_HEAD_SIZE}. Pass --ops reference.")
    if cos_sin:
        check_rows(cos_sin, rows, size)
    queries, y = (program.buffer(rows, heads * size) for _ in range(2))
    plan = program.words(PLAN_WORDS + 2 * rows.most * -(-heads // kv_heads // op.QUERIES))
    partials = program.buffer(RowCount.exactly(1), PARTIAL_FLOATS)
    where = Region.of_record(pages)
    norms = _vector(attention.query_norm, size), _vector(attention.key_norm, size), attention.norm_eps
    rotation = cos_sin.memory if cos_sin else None, bool(causal and attention.rotary and attention.rotary.interleaved)
    program.emit(op.WriteKV(rows.word, where, qkv.memory, *norms, *rotation, attention.scale, queries.memory))
    bias = None if causal else _vector(attention.bias, heads * (2 * attention.reach + 1)), attention.reach
    program.emit(
        op.Attend(where, queries.memory, causal, plan.memory, partials.memory, PARTIAL_FLOATS, y.memory, *bias)
    )
    program.emit(op.Merge(where, causal, plan.memory, partials.memory, y.memory))
    return y
