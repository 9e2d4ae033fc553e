"""`Ops` as launches of Triton kernels. Matmuls take bfloat16; their sums, and the residual stream, are float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.base import (
    Attention,
    Batch,
    DeviceSampler,
    Elementwise,
    Floats,
    Forward,
    Ints,
    Lora,
    LowRank,
    Ops,
    Read,
    Routing,
    Tensor,
)
from cleave.ops.checks import check_experts, check_rows, check_shape, elementwise_width, require
from cleave.ops.device import Buffer, Device
from cleave.ops.gpu import attention as attending
from cleave.ops.gpu.driver.arguments import Kind, Pointer
from cleave.ops.gpu.driver.cuda import CudaStream
from cleave.ops.gpu.graphs import Graphs
from cleave.ops.gpu.kernels import rows as kernels
from cleave.ops.gpu.lora import LazyLora, upload_adapter
from cleave.ops.gpu.matmul import LazyMatmul
from cleave.ops.gpu.moe import MoeDispatch
from cleave.ops.gpu.queue import LaunchQueue, padded
from cleave.ops.gpu.sampling import GpuSampler
from cleave.ops.gpu.tensors import GpuTensor, GpuTensors, Recipe, vector
from cleave.ops.gpu.weights import Matrix, load_matrices
from cleave.ops.group import Group
from cleave.settings import Settings

_LEAST_DRAWN = 4096


@dataclass(frozen=True, eq=False)
class _LazyElementwise:
    """A recipe. A norm can take over a sum."""

    queue: LaunchQueue
    function: Elementwise
    x: GpuTensor
    other: GpuTensor | None
    scalar: float
    width: int

    def __call__(self, y: Pointer) -> None:
        kind: Kind | None = "fp32" if self.function == "add" else None
        arguments: dict[str, Any] = {"x": self.x.stored(kind), "other": self.other and self.other.stored(kind), "y": y}
        arguments |= {"scalar": self.scalar, "FUNCTION": self.function, "HALVES": self.width < self.x.width}
        self.queue.each_row(kernels.elementwise, self.x.count.rows, self.width, **arguments)


class GpuOps(Ops):
    device: Device
    tensors: GpuTensors

    def __init__(self, settings: Settings, device: Device, group: Group | None = None) -> None:
        self.variant = f"triton-{version('triton')}-{device.architecture}"
        self.device, self.group, self.tensors = device, group, GpuTensors(device)
        # A token id of -1 - i in a batch stands for entry i here, as it is when the step runs.
        self.drawn = device.upload(np.zeros(max(_LEAST_DRAWN, settings.max_num_seqs), np.int32))
        self._quantized = settings.quantization == "wint8"
        self._most_rows = settings.max_num_batched_tokens
        self._queue = LaunchQueue(device)
        if group is not None and isinstance(device.main, CudaStream):
            group.run_on(device.main.handle.value or 0)

    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Matrix:
        return load_matrices(self.device, 1, lambda _: read(), exact=exact, quantized=self._quantized)

    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Matrix:
        return load_matrices(self.device, count, read, exact=False, quantized=self._quantized)

    def load_adapter(self, layers: Sequence[Sequence[LowRank]]) -> Buffer:
        return upload_adapter(self.device, layers)

    def capture(self, forward: Forward) -> Forward:
        def run(queue: LaunchQueue, batch: Batch) -> Any:
            before, self._queue = self._queue, queue
            try:
                return forward(batch)
            finally:
                self._queue = before

        return Graphs(self.device, self._most_rows, run)

    def sampler(self, vocab_size: int) -> DeviceSampler:
        return GpuSampler(self.device, self.tensors.buffer, self.drawn, vocab_size)

    def embed(self, table: Any, batch: Batch, scale: float = 1.0) -> GpuTensor:
        queue, media, media_of = self._queue, None, None
        count = queue.rows(batch)
        if self.group is not None:
            # It also puts the other ranks' steps after whatever rank 0 has queued for their KV.
            queue.exchange(self.group.broadcast, self.drawn)
        if batch.media is not None and batch.media_rows is not None:
            check_shape(batch.media, len(batch.media_rows), table.inputs)
            sources = np.full(count.rows, -1, np.int32)
            sources[batch.media_rows] = np.arange(len(batch.media_rows))
            media, media_of = self.tensors.from_numpy(batch.media).stored(), Pointer(self.device.upload(sources), "i32")
        queue.each_row(
            kernels.embed,
            count.rows,
            table.inputs,
            tokens=self._tokens(batch),
            drawn=Pointer(self.drawn, "i32"),
            table=table.memory,
            scales=table.scales,
            media_of=media_of,
            media=media,
            y=(y := queue.allocate(count.rows, table.inputs, "fp32")),
            vocabulary=table.outputs,
            scale=float(scale),
            PITCH=table.pitch,
        )
        return GpuTensor.holding(queue, count, table.inputs, y)

    def outputs(self, x: Any, batch: Batch) -> GpuTensor:
        queue = self._queue
        count, most = queue.output_rows(batch), x.count.rows

        def fill(batch: Batch) -> Ints:
            require(0 <= batch.output_rows.min(initial=0) <= batch.output_rows.max(initial=0) < most, "No such row.")
            return padded(batch.output_rows, count.rows, 0)

        sources, source = queue.numbers(batch, "outputs", count.rows, fill), x.stored()
        y = queue.allocate(count.rows, x.width, "fp32")
        queue.each_row(kernels.select, count.rows, x.width, x=source, sources=sources, y=y)
        return GpuTensor.holding(queue, count, x.width, y)

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> GpuTensor:
        check_rows(x, x.count, weight.inputs)
        return GpuTensor(
            self._queue, x.count, weight.outputs, LazyMatmul(self._queue, x, weight, vector(bias, weight.outputs))
        )

    def lora_linear(self, x: Any, weight: Any, bias: Tensor | None, lora: Lora, batch: Batch) -> GpuTensor:
        check_rows(x, self._queue.rows(batch), weight.inputs)
        matmul = LazyMatmul(self._queue, x, weight, vector(bias, weight.outputs))
        return GpuTensor(self._queue, x.count, weight.outputs, LazyLora(matmul, lora, batch))

    def gather(self, x: Any, width: int) -> GpuTensor:
        """At once, not when it is read: every rank must take part, and only rank 0 reads logits."""
        queue, rows, source = self._queue, x.count.rows, x.stored()
        assert self.group is not None
        require(width <= self.group.size * x.width, f"The ranks do not have {width} columns.")
        shards, y = (
            queue.allocate(self.group.size * rows, x.width, source.kind),
            queue.allocate(rows, width, source.kind),
        )
        if rows:
            queue.exchange(
                self.group.all_gather, shards.buffer, source.buffer.part(0, shards.buffer.size // self.group.size)
            )
        queue.each_row(kernels.join, rows, width, shards=shards, y=y, SHARD=x.width)
        return GpuTensor.holding(queue, x.count, width, y)

    def elementwise(
        self, function: Elementwise, x: Any, y: Any = None, scalar: float = 1.0, *, halves: bool = False
    ) -> GpuTensor:
        """A sum or a gate is fused into the matmul that makes its operand, if that has not run yet."""
        width, adds, matmul = elementwise_width(x, y, halves), function == "add", (y or x).recipe
        recipe: Recipe = _LazyElementwise(self._queue, function, x, y, float(scalar), width)
        if isinstance(matmul, LazyMatmul) and matmul.residual is None:
            if adds and y is not None and y is not x:
                recipe = replace(matmul, residual=x, factor=float(scalar))
            elif halves and scalar == 1 and not (adds or matmul.gate or matmul.matrix.exact):
                recipe = replace(matmul, gate=function)
        return GpuTensor(self._queue, x.count, width, recipe, "fp32" if adds else "bf16")

    def norm(self, x: Any, weight: Tensor, bias: Tensor | None, eps: float) -> GpuTensor:
        queue, rows, width = self._queue, x.count.rows, x.width
        constants: dict[str, Any] = {"weight": vector(weight, width), "bias": vector(bias, width), "eps": float(eps)}

        def recipe(y: Pointer) -> None:
            lazy = x.recipe
            if isinstance(lazy, _LazyElementwise) and lazy.function == "add" and lazy.other and lazy.scalar:
                source, addend, scale = lazy.x.exactly("fp32"), lazy.other.exactly("fp32"), lazy.scalar
                x.settle(queue.allocate(rows, width, "fp32"))
            else:
                source, addend, scale = x.exactly("fp32"), x.exactly("fp32"), 0.0
            arguments = constants | {"x": source, "addend": addend, "scale": scale, "total": x.exactly("fp32"), "y": y}
            queue.each_row(kernels.norm, rows, width, whole=True, **arguments)

        return GpuTensor(queue, x.count, width, recipe)

    def paged_attention(self, qkv: Any, attention: Attention, cache: Any, layer: int, batch: Batch) -> GpuTensor:
        return attending.paged_attention(self._queue, qkv, attention, cache, layer, batch)

    def full_attention(self, qkv: Any, attention: Attention, starts: Ints, angles: Floats | None = None) -> GpuTensor:
        return attending.full_attention(self._queue, qkv, attention, starts, angles)

    def experts(
        self,
        x: Any,
        router_logits: Any,
        routing: Routing,
        gate_up: Any,
        down: Any,
        batch: Batch | None = None,
        lora: Lora | None = None,
    ) -> GpuTensor:
        queue, group = self._queue, self.group
        check_experts(x, router_logits, routing, gate_up, down)
        tokens = self._tokens(batch) if batch is not None and routing.serves is not None else None
        moe = MoeDispatch(queue, router_logits, routing, gate_up, tokens, Pointer(self.drawn, "i32"))
        hidden: Any
        if lora is None:
            hidden, project = moe.matmul(x, gate_up, "silu"), partial(moe.matmul, matrix=down, gate=None)
        else:
            assert batch is not None
            check_rows(x, queue.rows(batch), x.width)
            hidden = self.gate(moe.lora_matmul(x, gate_up, lora, batch, routed=True), "silu")
            later = lora._replace(layer=lora.layer + down.count)
            project = partial(moe.lora_matmul, matrix=down, lora=later, batch=batch, routed=False)
        if group is not None and routing.held is None:
            return self.gather(moe.combine(project(self.gather(hidden, down.inputs))), x.width)
        outputs = project(hidden, zeroed=group is not None)
        if group is not None and x.count.rows:
            queue.exchange(group.merge, outputs.stored().buffer)
        return moe.combine(outputs)

    def _tokens(self, batch: Batch) -> Pointer:
        rows = self._queue.rows(batch).rows
        return self._queue.numbers(batch, "tokens", rows, lambda batch: padded(batch.token_ids, rows, 0))
