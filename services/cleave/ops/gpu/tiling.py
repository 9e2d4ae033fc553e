"""How a matmul is cut into tiles. It changes the speed, and must never change the bits.

So every tiling has at least 64 lines on the tensor cores' long side, and whole groups of four warps. With fewer, Triton
picks another instruction, which takes 8-bit weights in another order.
"""

from typing import NamedTuple

from cleave.ops.device import Device
from cleave.ops.gpu.weights import Matrix


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    transposed: bool  # the weights take the long side, which is also the one that can be widened in registers
    copied: bool = False  # by the GPU's tile engine, not through pointers


def choose_tiling(device: Device, rows: int, matrix: Matrix, *, gated: bool) -> Tiling:
    """For `rows` that share one matrix. They alone decide the tile's rows, which experts' matmuls rely on."""
    if device.architecture == "interpreter":
        return Tiling(16 if rows <= 16 else 128, 256, 256, 4, 1, transposed=rows <= 16, copied=rows > 16)
    has_tile_engine = int(device.architecture.removeprefix("sm_")) >= 90
    pair, quantized = 2 if gated or matrix.exact else 1, matrix.scales is not None
    if rows <= 16:  # many weights on their way, in little enough shared memory for two programs to a processor
        return Tiling(16, 64, 128 // pair, 4, 5, True, has_tile_engine)
    if rows <= 64:
        return Tiling(32 if rows <= 32 else 64, 64, 128, 4, 4, True, has_tile_engine)
    if rows <= 512 or matrix.exact:
        return Tiling(128, 64, 64, 4, 4, quantized, has_tile_engine)
    return Tiling(128, 256 // pair, 64, 8, 3, quantized, has_tile_engine)
