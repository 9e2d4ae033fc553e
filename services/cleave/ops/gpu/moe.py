"""Launches an MoE layer: routing, two grouped matmuls, and the combine."""

from typing import Any

from cleave.ops.base import Batch, Elementwise, Lora, Routing
from cleave.ops.device import Launch
from cleave.ops.gpu.driver.arguments import Kind, Pointer, cdiv, next_power_of_2
from cleave.ops.gpu.kernels.matmul import grouped_linear
from cleave.ops.gpu.kernels.moe import combine, group, route
from cleave.ops.gpu.kernels.rows import clear, select
from cleave.ops.gpu.lora import ExpertChoices, add_updates
from cleave.ops.gpu.matmul import weight_arguments
from cleave.ops.gpu.queue import GridRows, LaunchQueue
from cleave.ops.gpu.tensors import GpuTensor, vector
from cleave.ops.gpu.tiling import choose_tiling
from cleave.ops.gpu.weights import Matrix


class MoeDispatch:
    """Each row's experts, and the same sorted into groups that share an expert."""

    def __init__(
        self,
        queue: LaunchQueue,
        logits: GpuTensor,
        routing: Routing,
        gate_up: Matrix,
        tokens: Pointer | None,
        drawn: Pointer,
    ) -> None:
        self._queue, self._rows, self._top_k = queue, logits.count, routing.top_k
        rows, top_k, held = logits.count.rows, routing.top_k, routing.held or range(logits.width)
        self._held = held
        self._chosen, self._scales = queue.allocate(rows, top_k, "i32"), queue.allocate(rows, top_k, "fp32")
        serves: GpuTensor | None = routing.serves  # type: ignore[assignment]
        queue.each_row(
            route,
            rows,
            logits.width,
            whole=True,
            logits=logits.exactly("fp32"),
            bias=vector(routing.selection_bias, logits.width),
            serves=serves and serves.stored(),
            tokens=tokens,
            drawn=drawn,
            live=logits.count.live,
            chosen=self._chosen,
            scales=self._scales,
            TOP_K=top_k,
            NORMALIZE=routing.normalize,
            PADDED_K=next_power_of_2(top_k),
        )
        self._count = count = rows * top_k
        self._usual = cdiv(count, logits.width)  # choices for one expert
        size = choose_tiling(queue.device, self._usual, gate_up, gated=True).rows
        self._group_count = groups = min(count, len(held) + count // size)
        self._sorted, self._groups = queue.allocate(groups, size, "i32"), queue.allocate(groups, 1, "i32")
        arguments = {"chosen": self._chosen, "choices": self._sorted, "groups": self._groups, "count": count}
        arguments |= {"group_count": groups, "first_expert": held.start, "ROWS": size}
        arguments |= {"PADDED": next_power_of_2(max(32, len(held))), "CHUNK": 128 if count <= 128 else 2048}
        queue.launch(Launch(group, (len(held),), arguments))

    def matmul(self, x: GpuTensor, matrix: Matrix, gate: Elementwise | None, *, zeroed: bool = False) -> GpuTensor:
        """A row for each choice. With a `gate`, `x` is the routed rows, and without, the result of such a matmul."""
        y = self._launch(x, matrix, gate, "bf16", self._top_k if gate else 1, zeroed=zeroed)
        return GpuTensor.holding(self._queue, GridRows(self._count), matrix.outputs // (2 if gate else 1), y)

    def lora_matmul(
        self, x: GpuTensor, matrix: Matrix, lora: Lora, batch: Batch, *, routed: bool, zeroed: bool = False
    ) -> GpuTensor:
        """As `matmul`, with each row's adapter added. Of `routed` rows it gives the sums that a gate takes."""
        queue, width, per_row = self._queue, matrix.outputs, self._top_k if routed else 1
        y = sums = self._launch(x, matrix, None, "fp32", per_row, zeroed=zeroed)
        add_updates(queue, x, sums, width, lora, batch, ExpertChoices(self._chosen, self._held, self._top_k, per_row))
        if not routed:
            y = queue.allocate(self._count, width, "bf16")
            queue.each_row(select, self._count, width, x=sums, sources=None, y=y)
        return GpuTensor.holding(queue, GridRows(self._count), width, y)

    def combine(self, outputs: GpuTensor) -> GpuTensor:
        def recipe(y: Pointer) -> None:
            arguments: dict[str, Any] = {"outputs": outputs.stored(), "chosen": self._chosen, "scales": self._scales}
            self._queue.each_row(combine, self._rows.rows, outputs.width, y=y, TOP_K=self._top_k, **arguments)

        return GpuTensor(self._queue, self._rows, outputs.width, recipe)

    def _launch(
        self, x: GpuTensor, matrix: Matrix, gate: Elementwise | None, kind: Kind, per_row: int, *, zeroed: bool
    ) -> Pointer:
        queue = self._queue
        tiling = choose_tiling(queue.device, self._usual, matrix, gated=gate is not None)
        arguments = weight_arguments(matrix, tiling, gate)
        width = arguments["OUTPUTS"]
        arguments |= {"x": x.exactly("bf16"), "choices": self._sorted, "groups": self._groups}
        arguments |= {"y": (y := queue.allocate(self._count, width, kind)), "PER_ROW": per_row}
        if zeroed:
            queue.each_row(clear, self._count, width, y=y)
        grid = cdiv(width, tiling.columns), self._group_count
        queue.launch(Launch(grouped_linear, grid, arguments, tiling.warps, tiling.stages))
        return y
