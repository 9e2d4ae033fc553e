"""Copies scattered KV blocks from one pool to another in one launch."""

from typing import NamedTuple

from cleave.ops.device import Buffer, Launch
from cleave.ops.gpu.driver.arguments import Pointer
from cleave.ops.gpu.kernels.kv import UNIT_WORDS, move_pieces

_TILE_WORDS = 4096
_UNIT_BYTES = 4 * UNIT_WORDS.value


class Strided(NamedTuple):
    """Some heads of a pool, from the first of them on. Each layer of each block begins `pitch` bytes after the last."""

    memory: Buffer
    pitch: int


def move_blocks(target: Strided, source: Strided, moves: Buffer, count: int, layers: int, size: int) -> Launch:
    """`size` bytes of each layer of `count` blocks. `moves` is int32 [count, the source's block and the target's]."""
    arguments = {
        "target": Pointer(target.memory, "i32"),
        "source": Pointer(source.memory, "i32"),
        "moves": Pointer(moves, "i32"),
        "layers": layers,
        "target_pitch": target.pitch // _UNIT_BYTES,
        "source_pitch": source.pitch // _UNIT_BYTES,
        "size": size // _UNIT_BYTES,
        "TILE": _TILE_WORDS,
    }
    return Launch(move_pieces, (count * layers, -(-size // (4 * _TILE_WORDS))), arguments, warps=8)
