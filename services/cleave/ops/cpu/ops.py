"""`Ops` as kernel instructions: each call is run at once, or recorded when a forward pass is being captured."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.errors import StartupError
from cleave.ops.base import (
    Activation,
    Attention,
    Batch,
    Floats,
    Forward,
    Ints,
    Ops,
    Read,
    Rotary,
    Routing,
    Tensor,
    require,
    segments,
)
from cleave.ops.cpu import exchanges
from cleave.ops.cpu import instructions as op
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
        self._recording: Program | None = None

    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Packed:
        return self._weights.load(name, 1, lambda _: read(), exact=exact)

    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Packed:
        return self._weights.load(name, count, read)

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
                    recorded = (*self._record(forward, batch, capacity), capacity)
                program, result, _ = recorded
                program.run(self._team, batch)
                return CpuTensor(result.memory, RowCount.exactly(result.count.read()), result.row_shape)

        return replay

    def embed(self, table: Any, batch: Batch, scale: float = 1.0) -> CpuTensor:
        with self._program() as program:
            program.bounds.vocabulary = min(program.bounds.vocabulary, table.outputs)
            program.bounds.embedding_width = table.inputs
            y = program.buffer(program.rows(batch), table.inputs)
            program.emit(op.Embed(program.step(batch), table.memory, table.form, table.inputs, scale, y.memory))
        return y

    def outputs(self, x: Any, batch: Batch) -> CpuTensor:
        with self._program() as program:
            _check(x, program.rows(batch), x.width)
            y = program.buffer(program.output_rows(batch), x.width)
            program.emit(op.Select(program.step(batch), x.memory, x.width, y.memory))
        return y

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> CpuTensor:
        with self._program() as program:
            return _product(program, x, weight, x.count, x.count.word, bias=_vector(bias, weight.outputs))

    def gather(self, x: Any, width: int) -> CpuTensor:
        with self._program() as program:
            return _gather(program, self.group, x, width)

    def add(self, x: Any, y: Any, scale: float = 1.0) -> CpuTensor:
        _check(y, x.count, x.width)
        with self._program() as program:
            result = program.buffer(x.count, x.width)
            program.emit(op.Add(x.count.word, x.width, x.memory, y.memory, scale, result.memory))
        return result

    def rms_norm(self, x: Any, weight: Tensor, eps: float) -> CpuTensor:
        return self._norm(x, weight, None, eps)

    def layer_norm(self, x: Any, weight: Tensor, bias: Tensor, eps: float) -> CpuTensor:
        return self._norm(x, weight, bias, eps)

    def activate(self, x: Any, activation: Activation) -> CpuTensor:
        with self._program() as program:
            return _activate(program, x, activation, gated=False)

    def gate(self, x: Any, activation: Activation) -> CpuTensor:
        with self._program() as program:
            return _activate(program, x, activation, gated=True)

    def paged_attention(self, qkv: Any, attention: Attention, cache: Any, layer: int, batch: Batch) -> CpuTensor:
        layout = cache.layout
        require((layout.kv_heads, layout.head_size) == (attention.kv_heads, attention.head_size), "Heads differ.")
        require(0 <= layer < layout.layers, f"The KV cache has no layer {layer}.")
        shift = layout.block_size.bit_length() - 1
        require(layout.block_size == 1 << shift >= op.PAGE, f"A block cannot hold {layout.block_size} tokens.")
        with self._program() as program:
            program.bounds.blocks, program.bounds.block_size = cache.blocks.shape[0], layout.block_size
            offset = layer * layout.block_bytes // layout.layers
            where = (program.step(batch), Region.of(cache.blocks), offset, layout.block_bytes, shift)
            rotary = attention.rotary
            turns = _turns(program, rotary, batch) if rotary else None
            pages = op.Pages(*where, 2, attention.heads, attention.kv_heads, attention.head_size)
            interleaved = bool(rotary and rotary.interleaved)
            return _attend(program, qkv, program.rows(batch), attention, pages, turns, interleaved, causal=True)

    def full_attention(self, qkv: Any, attention: Attention, starts: Ints, angles: Floats | None = None) -> CpuTensor:
        """Paged attention without a mask, over float32 pages that last for this call."""
        with self._program() as program:
            if program.capacity is not None:
                raise TypeError("Full attention cannot be captured.")
            batch, blocks = segments(starts, op.PAGE)
            program.bounds.blocks, program.bounds.block_size = blocks, op.PAGE
            rows, pairs, turns = program.rows(batch), attention.head_size // 2, None
            if angles is not None:
                require(angles.shape == (rows.most, pairs), f"Angles of the shape {angles.shape} do not fit.")
                turns = program.buffer(rows, 2 * pairs)
                given = Region.holding(angles, np.float32)
                program.emit(op.RopeTable(program.step(batch), pairs, given, None, None, 1.0, turns.memory))
            block_floats = 2 * op.PAGE * attention.kv_heads * attention.head_size
            memory, shift = Region.allocate(blocks * block_floats), op.PAGE.bit_length() - 1
            where = (program.step(batch), memory, 0, 4 * block_floats, shift)
            pages = op.Pages(*where, 4, attention.heads, attention.kv_heads, attention.head_size)
            return _attend(program, qkv, rows, attention, pages, turns, False, causal=False)

    def experts(
        self, x: Any, router_logits: Any, routing: Routing, gate_up: Any, down: Any, batch: Batch | None = None
    ) -> CpuTensor:
        experts, top_k, rows, held = router_logits.width, routing.top_k, x.count, routing.held
        _check(router_logits, rows, experts)
        require(gate_up.count == down.count == len(held or range(experts)), "The router has other experts.")
        require(0 < top_k <= experts, f"Cannot choose {top_k} of {experts} experts.")
        require(experts < op.SCRATCH_FLOATS - op.LANES, f"{experts} experts are too many.")
        with self._program() as program:
            serves: Any = routing.serves
            step = None
            if serves is not None:
                assert batch is not None
                _check(x, program.rows(batch), x.width)
                program.bounds.vocabulary = min(program.bounds.vocabulary, serves.count.most)
                step, serves = program.step(batch), serves.memory
            chosen, shares, sources = (program.buffer(rows, top_k) for _ in range(3))
            ends = program.words(experts)
            choice = (experts, top_k, routing.normalize, _vector(routing.selection_bias, experts), serves, step)
            program.emit(op.MoeRoute(rows.word, router_logits.memory, *choice, chosen.memory, shares.memory))
            program.emit(op.MoeSort(rows.word, experts, top_k, chosen.memory, ends.memory, sources.memory))

            slots = RowCount(ends.memory.word(experts - 1), rows.most * top_k)
            if held is None:
                parts = _run_experts(program, self.group, x, gate_up, down, slots, ends, sources)
            else:
                assert self.group is not None
                own_ends, own_sources = program.words(len(held)), program.buffer(rows, top_k)
                places = ends.memory, sources.memory, own_ends.memory, own_sources.memory
                program.call(partial(exchanges.take_slots, held, *places))
                own_slots = RowCount(own_ends.memory.word(len(held) - 1), slots.most)
                own = _run_experts(program, None, x, gate_up, down, own_slots, own_ends, own_sources)
                parts = program.buffer(slots, own.width)
                merged = ends.memory, slots, own.memory, parts.memory, own.width
                program.call(partial(exchanges.merge_slots, self.group, held, *merged))
            y = program.buffer(rows, down.outputs)
            program.emit(op.MoeCombine(rows.word, top_k, chosen.memory, shares.memory, parts.memory, y.width, y.memory))
            return _gather(program, self.group if held is None else None, y, x.width)

    def _norm(self, x: CpuTensor, weight: Tensor, bias: Tensor | None, eps: float) -> CpuTensor:
        with self._program() as program:
            y = program.buffer(x.count, x.width)
            vectors = _vector(weight, x.width), _vector(bias, x.width)
            program.emit(op.Norm(x.count.word, x.width, x.memory, *vectors, eps, y.memory))
        return y

    @contextmanager
    def _program(self) -> Iterator[Program]:
        with self._lock:
            if self._recording:
                yield self._recording
            else:
                yield (program := Program())
                program.run(self._team)

    def _record(self, forward: Forward, batch: Batch, capacity: int) -> tuple[Program, Any]:
        self._recording = program = Program(capacity)
        try:
            return program, forward(batch)
        finally:
            self._recording = None


def _check(x: CpuTensor, count: RowCount, width: int) -> None:
    require(x.width == width, f"Rows of {x.width} numbers were given where {width} are needed.")
    require(x.count.matches(count), "The numbers of rows differ.")


def _vector(tensor: Any, width: int) -> Region | None:
    if tensor is None:
        return None
    require((tensor.count.most, *tensor.row_shape) == (width,), f"A vector of {width} numbers is needed.")
    memory: Region = tensor.memory
    return memory


def _product(
    program: Program,
    x: CpuTensor,
    weight: Packed,
    rows: RowCount,
    ends: Region,
    *,
    sources: Region | None = None,
    bias: Region | None = None,
) -> CpuTensor:
    _check(x, x.count, weight.inputs)
    slabs = -(-weight.inputs // op.SLAB)
    plan = program.words(PLAN_WORDS + 3 * (weight.count + rows.most // op.BAND))
    tiles, y = program.buffer(rows, slabs * op.SLAB), program.buffer(rows, weight.outputs)
    program.emit(op.Pack(ends, weight.count, sources, x.memory, x.width, weight.form, plan.memory, tiles.memory))
    program.emit(
        op.Matmul(plan.memory, tiles.memory, weight.memory, weight.count, weight.form, slabs, y.width, bias, y.memory)
    )
    return y


def _activate(program: Program, x: CpuTensor, activation: Activation, *, gated: bool) -> CpuTensor:
    require(not gated or x.width % 2 == 0, f"Rows of {x.width} numbers have no halves.")
    y = program.buffer(x.count, x.width // 2 if gated else x.width)
    program.emit(op.Activate(x.count.word, y.width, x.memory, op.ACTIVATIONS.index(activation), gated, y.memory))
    return y


def _gather(program: Program, group: Group | None, x: CpuTensor, width: int) -> CpuTensor:
    if group is None:
        return x
    require(width <= group.size * x.width, f"{group.size} shares of {x.width} numbers do not make {width}.")
    stacked, y = program.buffer(x.count, group.size * x.width), program.buffer(x.count, width)
    program.call(partial(exchanges.gather, group, x.count, x.memory, x.width, stacked.memory, y.memory, width))
    return y


def _run_experts(
    program: Program,
    group: Group | None,
    x: CpuTensor,
    gate_up: Packed,
    down: Packed,
    slots: RowCount,
    ends: CpuTensor,
    sources: CpuTensor,
) -> CpuTensor:
    """Each slot's expert on its row. With `group`, the matrices are shares."""
    hidden = _product(program, x, gate_up, slots, ends.memory, sources=sources.memory)
    hidden = _gather(program, group, _activate(program, hidden, "silu", gated=True), down.inputs)
    return _product(program, hidden, down, slots, ends.memory)


def _turns(program: Program, rotary: Rotary, batch: Batch) -> CpuTensor:
    if rotary not in program.turns:
        pairs, axes = len(rotary.frequencies), None
        if rotary.axes is not None:
            require(len(rotary.axes) == pairs and set(rotary.axes) <= {0, 1, 2}, "Each pair needs one of three axes.")
            axes = Region.holding(rotary.axes, np.int32)
        program.turns[rotary] = y = program.buffer(program.rows(batch), 2 * pairs)
        frequencies = Region.holding(rotary.frequencies, np.float32)
        program.emit(op.RopeTable(program.step(batch), pairs, None, frequencies, axes, rotary.scale, y.memory))
    return program.turns[rotary]


def _attend(
    program: Program,
    qkv: CpuTensor,
    rows: RowCount,
    attention: Attention,
    pages: op.Pages,
    turns: CpuTensor | None,
    interleaved: bool,
    *,
    causal: bool,
) -> CpuTensor:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    if size > op.MAX_HEAD_SIZE:
        raise StartupError(f"The tuned kernels take heads of at most {op.MAX_HEAD_SIZE}. Pass --ops reference.")
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads.")
    _check(qkv, rows, (heads + 2 * kv_heads) * size)
    if turns:
        _check(turns, rows, size)
    queries, y = (program.buffer(rows, heads * size) for _ in range(2))
    plan = program.words(PLAN_WORDS + 2 * rows.most * -(-heads // kv_heads // op.QUERIES))
    partials = program.buffer(RowCount.exactly(1), PARTIAL_FLOATS)
    where = Region.of_record(pages)
    norms = _vector(attention.query_norm, size), _vector(attention.key_norm, size), attention.norm_eps
    rotation = turns.memory if turns else None, interleaved
    program.emit(op.WriteKV(where, qkv.memory, *norms, *rotation, attention.scale, queries.memory))
    program.emit(op.Attend(where, queries.memory, causal, plan.memory, partials.memory, PARTIAL_FLOATS, y.memory))
    program.emit(op.Merge(where, causal, plan.memory, partials.memory, y.memory))
    return y
