"""Launches matmuls, with what follows them fused in: the gate of an MLP, or the sum with a residual."""

from dataclasses import dataclass
from typing import Any

from cleave.ops.base import Elementwise
from cleave.ops.device import Launch
from cleave.ops.gpu.driver.arguments import Pointer, Tiles, cdiv
from cleave.ops.gpu.kernels.matmul import linear
from cleave.ops.gpu.queue import LaunchQueue, pitch
from cleave.ops.gpu.tensors import GpuTensor
from cleave.ops.gpu.tiling import Tiling, choose_tiling
from cleave.ops.gpu.weights import Matrix


@dataclass(frozen=True, eq=False)
class LazyMatmul:
    """A recipe for `GpuTensor`."""

    queue: LaunchQueue
    x: GpuTensor
    matrix: Matrix
    bias: Pointer | None
    gate: Elementwise | None = None
    residual: GpuTensor | None = None
    factor: float = 1.0  # of the matmul, where it is added to `residual`

    def __call__(self, y: Pointer) -> None:
        matrix, device, rows = self.matrix, self.queue.device, self.x.count.rows
        tiling = choose_tiling(device, rows, matrix, gated=self.gate is not None)
        x = self.x.exactly("bf16")
        x_tiles = Tiles(x, (rows, matrix.inputs), pitch(matrix.inputs, "bf16"), (tiling.rows, tiling.depth))
        arguments: dict[str, Any] = weight_arguments(matrix, tiling, self.gate)
        arguments |= {
            "x": x,
            "x_tiles": x_tiles if tiling.copied else None,
            "bias": self.bias,
            "residual": self.residual and self.residual.stored(),
            "y": y,
            "rows": rows,
            "factor": self.factor,
            "EXACT": matrix.exact,
        }
        tiles = cdiv(rows, tiling.rows) * cdiv(arguments["OUTPUTS"], tiling.columns)
        self.queue.launch(Launch(linear, (tiles,), arguments, tiling.warps, tiling.stages))


def weight_arguments(matrix: Matrix, tiling: Tiling, gate: Elementwise | None) -> dict[str, Any]:
    tiles = Tiles(matrix.memory, (matrix.lines, matrix.inputs), matrix.pitch, (tiling.columns, tiling.depth))
    return {
        "weight": matrix.memory,
        "weight_tiles": tiles if tiling.copied else None,
        "scales": matrix.scales,
        "OUTPUTS": matrix.outputs // 2 if gate else matrix.outputs,
        "INPUTS": matrix.inputs,
        "PITCH": matrix.pitch,
        "GATE": gate,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "TRANSPOSED": tiling.transposed,
    }
