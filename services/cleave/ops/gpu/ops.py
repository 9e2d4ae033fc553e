"""`Ops` as launches of Triton kernels. Products take bfloat16; their sums, and the residual stream, are float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.base import (
    Activation,
    Attention,
    Batch,
    DeviceSampler,
    Floats,
    Forward,
    Ints,
    Ops,
    Read,
    Routing,
    Tensor,
    require,
)
from cleave.ops.device import Device
from cleave.ops.gpu import attention as attending
from cleave.ops.gpu.driver.arguments import Pointer
from cleave.ops.gpu.driver.cuda import CudaStream
from cleave.ops.gpu.graphs import Graphs
from cleave.ops.gpu.kernels import rows as kernels
from cleave.ops.gpu.matmul import LazyMatmul
from cleave.ops.gpu.moe import MoeDispatch
from cleave.ops.gpu.queue import LaunchQueue, padded
from cleave.ops.gpu.sampling import GpuSampler
from cleave.ops.gpu.tensors import GpuTensor, GpuTensors, check, vector
from cleave.ops.gpu.weights import Matrix, load_matrices
from cleave.ops.group import Group
from cleave.settings import Settings

_LEAST_DRAWN = 4096


@dataclass(frozen=True, eq=False)
class _Sum:
    """A recipe that a norm can take over."""

    work: LaunchQueue
    x: GpuTensor
    addend: GpuTensor
    share: float

    def __call__(self, y: Pointer) -> None:
        x, addend = self.x.stored("fp32"), self.addend.stored("fp32")
        self.work.each_row(kernels.add, self.x.count.rows, self.x.width, x=x, addend=addend, y=y, share=self.share)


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
        self._work = LaunchQueue(device)
        if group is not None and isinstance(device.main, CudaStream):
            group.run_on(device.main.handle.value or 0)

    def load_matrix(self, name: str, read: Read, *, exact: bool = False) -> Matrix:
        return load_matrices(self.device, 1, lambda _: read(), exact=exact, quantized=self._quantized)

    def load_experts(self, name: str, count: int, read: Callable[[int], NDArray[Any]]) -> Matrix:
        return load_matrices(self.device, count, read, exact=False, quantized=self._quantized)

    def capture(self, forward: Forward) -> Forward:
        def run(work: LaunchQueue, batch: Batch) -> Any:
            before, self._work = self._work, work
            try:
                return forward(batch)
            finally:
                self._work = before

        return Graphs(self.device, self._most_rows, run)

    def sampler(self, vocab_size: int) -> DeviceSampler:
        return GpuSampler(self.device, self.tensors.buffer, self.drawn, vocab_size)

    def embed(self, table: Any, batch: Batch, scale: float = 1.0) -> GpuTensor:
        work, media, media_of = self._work, None, None
        count = work.rows(batch)
        if self.group is not None:
            # It also puts the other ranks' steps after whatever rank 0 has queued for their KV.
            work.exchange(self.group.broadcast, self.drawn)
        if batch.media is not None and batch.media_rows is not None:
            require(batch.media.shape == (len(batch.media_rows), table.inputs), "The media do not fit their rows.")
            sources = np.full(count.rows, -1, np.int32)
            sources[batch.media_rows] = np.arange(len(batch.media_rows))
            media, media_of = self.tensors.from_numpy(batch.media).stored(), Pointer(self.device.upload(sources), "i32")
        work.each_row(
            kernels.embed,
            count.rows,
            table.inputs,
            tokens=self._tokens(batch),
            drawn=Pointer(self.drawn, "i32"),
            table=table.memory,
            scales=table.scales,
            media_of=media_of,
            media=media,
            y=(y := work.allocate(count.rows, table.inputs, "fp32")),
            vocabulary=table.outputs,
            scale=float(scale),
            PITCH=table.pitch,
        )
        return GpuTensor.holding(work, count, table.inputs, y)

    def outputs(self, x: Any, batch: Batch) -> GpuTensor:
        work = self._work
        count, most = work.output_rows(batch), x.count.rows

        def fill(batch: Batch) -> Ints:
            require(0 <= batch.output_rows.min(initial=0) <= batch.output_rows.max(initial=0) < most, "No such row.")
            return padded(batch.output_rows, count.rows, 0)

        sources, source = work.numbers(batch, "outputs", count.rows, fill), x.stored()
        y = work.allocate(count.rows, x.width, "fp32")
        work.each_row(kernels.select, count.rows, x.width, x=source, sources=sources, y=y)
        return GpuTensor.holding(work, count, x.width, y)

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> GpuTensor:
        check(x, x.count, weight.inputs)
        return GpuTensor(
            self._work, x.count, weight.outputs, LazyMatmul(self._work, x, weight, vector(bias, weight.outputs))
        )

    def gather(self, x: Any, width: int) -> GpuTensor:
        """At once, not when it is read: every rank must take part, and only rank 0 reads logits."""
        work, rows, source = self._work, x.count.rows, x.stored()
        assert self.group is not None
        require(width <= self.group.size * x.width, f"The ranks do not have {width} columns.")
        shares, y = work.allocate(self.group.size * rows, x.width, source.kind), work.allocate(rows, width, source.kind)
        if rows:
            work.exchange(
                self.group.all_gather, shares.buffer, source.buffer.part(0, shares.buffer.size // self.group.size)
            )
        work.each_row(kernels.join, rows, width, shares=shares, y=y, SHARE=x.width)
        return GpuTensor.holding(work, x.count, width, y)

    def add(self, x: Any, y: Any, scale: float = 1.0) -> GpuTensor:
        check(y, x.count, x.width)
        if isinstance(y.recipe, LazyMatmul) and y.recipe.residual is None and x is not y:
            return GpuTensor(self._work, x.count, x.width, replace(y.recipe, residual=x, share=float(scale)))
        return GpuTensor(self._work, x.count, x.width, _Sum(self._work, x, y, float(scale)))

    def rms_norm(self, x: Any, weight: Tensor, eps: float) -> GpuTensor:
        return self._norm(x, weight, None, eps)

    def layer_norm(self, x: Any, weight: Tensor, bias: Tensor, eps: float) -> GpuTensor:
        return self._norm(x, weight, bias, eps)

    def activate(self, x: Any, activation: Activation) -> GpuTensor:
        return self._activate(x, activation, x.width)

    def gate(self, x: Any, activation: Activation) -> GpuTensor:
        require(x.width % 2 == 0, f"Rows of {x.width} numbers have no halves.")
        product = x.recipe
        if isinstance(product, LazyMatmul) and not (product.gate or product.residual or product.matrix.exact):
            return GpuTensor(self._work, x.count, x.width // 2, replace(product, gate=activation), "bf16")
        return self._activate(x, activation, x.width // 2)

    def paged_attention(self, qkv: Any, attention: Attention, cache: Any, layer: int, batch: Batch) -> GpuTensor:
        return attending.paged_attention(self._work, qkv, attention, cache, layer, batch)

    def full_attention(self, qkv: Any, attention: Attention, starts: Ints, angles: Floats | None = None) -> GpuTensor:
        return attending.full_attention(self._work, qkv, attention, starts, angles)

    def experts(
        self, x: Any, router_logits: Any, routing: Routing, gate_up: Any, down: Any, batch: Batch | None = None
    ) -> GpuTensor:
        work, group, experts = self._work, self.group, router_logits.width
        check(router_logits, x.count, experts)
        check(x, x.count, gate_up.inputs)
        require(0 < routing.top_k <= experts, f"Cannot choose {routing.top_k} of {experts} experts.")
        require(gate_up.count == down.count == len(routing.held or range(experts)), "The numbers of experts differ.")
        tokens = self._tokens(batch) if batch is not None and routing.serves is not None else None
        choices = MoeDispatch(work, router_logits, routing, gate_up, tokens, Pointer(self.drawn, "i32"))
        hidden = choices.product(x, gate_up, "silu")
        if group is not None and routing.held is None:
            return self.gather(choices.mix(choices.product(self.gather(hidden, down.inputs), down, None)), x.width)
        outputs = choices.product(hidden, down, None, zeroed=group is not None)
        if group is not None and x.count.rows:
            work.exchange(group.merge, outputs.stored().buffer)
        return choices.mix(outputs)

    def _tokens(self, batch: Batch) -> Pointer:
        rows = self._work.rows(batch).rows
        return self._work.numbers(batch, "tokens", rows, lambda batch: padded(batch.token_ids, rows, 0))

    def _activate(self, x: GpuTensor, activation: Activation, width: int) -> GpuTensor:
        work, gated = self._work, width < x.width

        def recipe(y: Pointer) -> None:
            work.each_row(kernels.activate, x.count.rows, width, x=x.stored(), y=y, NAME=activation, GATED=gated)

        return GpuTensor(work, x.count, width, recipe, "bf16")

    def _norm(self, x: GpuTensor, weight: Tensor, bias: Tensor | None, eps: float) -> GpuTensor:
        work, rows, width = self._work, x.count.rows, x.width
        constants: dict[str, Any] = {"weight": vector(weight, width), "bias": vector(bias, width), "eps": float(eps)}

        def recipe(y: Pointer) -> None:
            if isinstance(pending := x.recipe, _Sum) and pending.share:
                source, addend, share = pending.x.exactly("fp32"), pending.addend.exactly("fp32"), pending.share
                x.settle(work.allocate(rows, width, "fp32"))
            else:
                source, addend, share = x.exactly("fp32"), x.exactly("fp32"), 0.0
            arguments = constants | {"x": source, "addend": addend, "share": share, "total": x.exactly("fp32"), "y": y}
            work.each_row(kernels.norm, rows, width, whole=True, **arguments)

        return GpuTensor(work, x.count, width, recipe)
