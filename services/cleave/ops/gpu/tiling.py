"""How a product is cut into tiles. It changes the speed, never the bits. Tuned on an H100."""

from typing import NamedTuple

from cleave.ops.gpu.device import Device
from cleave.ops.gpu.weights import Matrix


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    turned: bool = False
    ahead: int = 0  # inputs of each line to prefetch
    persistent: bool = False
    flatten: bool = False
    plain_x: bool = False
    plain_w: bool = False


def tiling(device: Device, rows: int, matrix: Matrix, *, gated: bool) -> Tiling:
    """`rows` share one matrix."""
    t = _tiling(device, rows, matrix, gated=gated)
    return t._replace(plain_x=True, plain_w=True) if device.architecture.startswith("sm_8") else t


def _tiling(device: Device, rows: int, matrix: Matrix, *, gated: bool) -> Tiling:
    if device.architecture == "interpreter":
        return Tiling(
            16 if rows <= 16 else 128, 256, 256, 4, 1, turned=rows <= 16, plain_x=rows <= 16, plain_w=rows <= 16
        )
    double = gated or matrix.exact
    turned = matrix.scales is not None
    if rows <= 16 and turned:
        return Tiling(16, 64, 128 if double else 256, 4, 5, True)
    if rows <= 16:
        return Tiling(16, 32, 128 if double else 256, 2, 5, turned)
    if rows <= 64:
        return Tiling(32 if rows <= 32 else 64, 64, 128, 4, 4, True)
    if rows <= 512 or matrix.exact:
        return Tiling(128, 64, 64, 4, 4, turned)
    return Tiling(128, 128 if double else 256, 64, 8, 3, turned)
