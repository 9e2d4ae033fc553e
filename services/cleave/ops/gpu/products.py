"""Launches products, with what follows them fused in: the gate of an MLP, or the sum with a residual."""

from dataclasses import dataclass
from typing import Any

from triton import cdiv

from cleave.ops.base import Activation
from cleave.ops.gpu import tiling as tilings
from cleave.ops.gpu.kernels.linear import linear
from cleave.ops.gpu.launch import Launch, Pointer, Tiles
from cleave.ops.gpu.tensors import Rows
from cleave.ops.gpu.tiling import Tiling
from cleave.ops.gpu.weights import Matrix
from cleave.ops.gpu.work import Work, pitch


@dataclass(frozen=True, eq=False)
class Product:
    """A recipe for `Rows`."""

    work: Work
    x: Rows
    matrix: Matrix
    bias: Pointer | None
    gate: Activation | None = None
    residual: Rows | None = None
    share: float = 1.0

    def __call__(self, y: Pointer) -> None:
        self.work.launch(self.launch(y, self.x.count.rows))

    def launch(self, y: Pointer, rows: int) -> Launch:
        matrix, device = self.matrix, self.work.device
        tiling = tilings.tiling(device, rows, matrix, gated=self.gate is not None)
        x = Tiles(
            self.x.exactly("bf16"), (rows, matrix.inputs), pitch(matrix.inputs, "bf16"), (tiling.rows, tiling.depth)
        )
        arguments = weight_arguments(matrix, tiling, self.gate)
        arguments |= {"x": x, "bias": self.bias, "y": y, "rows": rows, "EXACT": matrix.exact}
        arguments |= {"residual": self.residual and self.residual.stored(), "share": self.share}
        arguments |= {
            "AHEAD": min(tiling.ahead, matrix.inputs) if matrix.inputs % 128 == 0 else 0,
            "FLATTEN": tiling.flatten,
            "plain": None,
        }
        if tiling.plain_x:
            arguments |= {"x": None, "plain": x.pointer}
        tiles = cdiv(rows, tiling.rows) * cdiv(arguments["OUTPUTS"], tiling.columns)
        return Launch(
            linear,
            (min(tiles, device.processors) if tiling.persistent else tiles,),
            arguments,
            tiling.warps,
            tiling.stages,
        )


def weight_arguments(matrix: Matrix, tiling: Tiling, gate: Activation | None) -> dict[str, Any]:
    return {
        "weight": None
        if tiling.plain_w
        else Tiles(matrix.memory, (matrix.lines, matrix.inputs), matrix.pitch, (tiling.columns, tiling.depth)),
        "memory": matrix.memory,
        "scales": matrix.scales,
        "OUTPUTS": matrix.outputs // 2 if gate else matrix.outputs,
        "INPUTS": matrix.inputs,
        "GATE": gate,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "TURNED": tiling.turned,
    }
