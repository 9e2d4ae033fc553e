"""The kernel that copies KV blocks between pools."""

import triton.language as tl

from cleave.ops.gpu.kernels.prelude import begin, jit

# One number of a head, as key and as value, for the smallest block. Counting in these shows the compiler the alignment.
UNIT_WORDS = tl.constexpr(16)


@jit
def move_pieces(
    target: tl.tensor,
    source: tl.tensor,
    moves: tl.tensor,
    layers: tl.tensor,
    target_pitch: tl.tensor,
    source_pitch: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A program copies one tile of one layer of one block. The pitches and the size are in units."""
    begin()
    move, layer = tl.program_id(0) // layers, tl.program_id(0) % layers
    read = (tl.load(moves + 2 * move).to(tl.int64) * layers + layer) * source_pitch * UNIT_WORDS
    written = (tl.load(moves + 2 * move + 1).to(tl.int64) * layers + layer) * target_pitch * UNIT_WORDS
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = words < size * UNIT_WORDS
    tl.store(target + written + words, tl.load(source + read + words, inside), inside)
