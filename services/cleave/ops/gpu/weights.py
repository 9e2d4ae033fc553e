"""Puts a checkpoint's matrices on the GPU, in the form that matmuls read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.checks import read_alike
from cleave.ops.device import Buffer, Device, Launch
from cleave.ops.gpu.driver.arguments import BYTES, Kind, Pointer, cdiv, next_power_of_2
from cleave.ops.gpu.kernels.matmul import pack

_KINDS: dict[str, Kind] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_PIECE_BYTES = 64 << 20  # uploaded at a time, beside the matrix itself


@dataclass(frozen=True, eq=False)
class Matrix:
    """`count` matrices [outputs, inputs], line after line.

    In 8 bits, a weight is its level times its line's scale. An exact matrix is the sum of two in bfloat16.
    """

    memory: Pointer
    scales: Pointer | None
    count: int
    outputs: int
    inputs: int
    exact: bool

    @property
    def pitch(self) -> int:
        return _pitch(self.inputs)

    @property
    def lines(self) -> int:
        return self.count * self.outputs * (1 + self.exact)


def _pitch(inputs: int) -> int:
    return -(-inputs // 16) * 16


def allocate_matrix(device: Device, count: int, outputs: int, inputs: int, *, exact: bool, quantized: bool) -> Matrix:
    kind: Kind = "i8" if quantized and not exact else "bf16"
    memory = device.allocate(count * outputs * (1 + exact) * _pitch(inputs) * BYTES[kind])
    scales = Pointer(device.allocate(4 * count * outputs), "fp32") if kind == "i8" else None
    return Matrix(Pointer(memory, kind), scales, count, outputs, inputs, exact)


def write_lines(device: Device, matrix: Matrix, first: int, lines: int, source: Pointer) -> None:
    """From `source` [lines, inputs]."""
    columns = next_power_of_2(matrix.inputs)
    together = max(1, device.grain // columns)
    arguments = {"source": source, "target": matrix.memory, "scales": matrix.scales, "first": first, "lines": lines}
    arguments |= {"INPUTS": matrix.inputs, "PITCH": matrix.pitch, "LINES": together, "PADDED": columns}
    arguments["REST"] = matrix.outputs if matrix.exact else None
    device.main.launch(Launch(pack, (cdiv(lines, together),), arguments, warps=min(32, max(4, columns // 1024))))


def load_matrices(
    device: Device, count: int, read: Callable[[int], NDArray[Any]], *, exact: bool, quantized: bool
) -> Matrix:
    for index, array in enumerate(map(np.ascontiguousarray, read_alike(count, read))):
        if index == 0:
            matrix = allocate_matrix(device, count, *array.shape, exact=exact, quantized=quantized)
        kind, first = _KINDS[array.dtype.name], index * matrix.outputs
        if kind == matrix.memory.kind and matrix.pitch == matrix.inputs and not exact:
            device.main.copy(matrix.memory.buffer.part(index * array.nbytes), Buffer.of(array))
            continue
        step = max(1, _PIECE_BYTES // array[0].nbytes)
        for start in range(0, len(array), step):
            piece = array[start : start + step]
            write_lines(device, matrix, first + start, len(piece), Pointer(device.upload(piece), kind))
    return matrix
