"""Matmuls, for one matrix or a stack of experts.

Rows are cut into bands that stay in the cache, and bands into tiles that fit the registers. A plan holds the
words named below, then the first row, the row count and the matrix of each band.
"""

from cleave.ops.cpu.instructions import BAND, INT8, LANES, PANEL, SLAB, SLAB_BYTES, Matmul, Pack
from cleave.ops.cpu.kernels.dots import ROUNDED_WORDS, dot_tile, round_slab
from cleave.ops.cpu.kernels.language import Pointer, address, keep, kernel, load, parts, reader, store
from cleave.ops.cpu.kernels.rows import copy
from cleave.ops.cpu.kernels.tiles import matmul_tile, tile_rows

BANDS, MOST_TILES, SPAN, FIRST_BAND = range(4)
SLICE_SLABS = 64  # a band of many tiles takes its inputs in slices of at most this many slabs
MAX_SPAN = 8  # panels in an item, where they share such a slice
ITEM_BYTES = 1 << 16  # of weights, when a band is one tile: larger items leave threads idle at the end
FETCH_DISTANCE = 4096  # bytes

read_pack, read_matmul = reader(Pack), reader(Matmul)


@kernel
def slab_words(form: int) -> int:
    """The 32-bit words of one row's inputs to a slab."""
    return ROUNDED_WORDS if form >= INT8 else SLAB


@kernel
def plan_pack(words: Pointer, threads: int) -> int:
    op = read_pack(words)
    bands, most, start = 0, 0, 0
    for group in range(op.groups):
        end = op.ends[group]
        for left in range(parts(end - start, BAND), 0, -1):
            rows = parts(end - start, left)
            band = op.plan + FIRST_BAND + 3 * bands
            band[0], band[1], band[2] = start, rows, group
            bands, most, start = bands + 1, max(most, rows), start + rows
    most_tiles = parts(most, tile_rows())
    op.plan[BANDS], op.plan[MOST_TILES] = bands, most_tiles
    return bands * most_tiles


@kernel
def pack(words: Pointer, item: int, scratch: Pointer) -> None:
    """Writes one tile's rows as [slabs, rows, SLAB], padded with zeros, and rounded if the weights are quantized."""
    op = read_pack(words)
    band, tile = op.plan + FIRST_BAND + 3 * (item // op.plan[MOST_TILES]), item % op.plan[MOST_TILES]
    tiles, slabs = parts(band[1], tile_rows()), parts(op.width, SLAB)
    if tile >= tiles:
        return
    first = band[0] + band[1] * tile // tiles
    height = band[0] + band[1] * (tile + 1) // tiles - first
    for row in range(height):
        x = op.x + (op.sources[first + row] if address(op.sources) else first + row) * op.width
        for slab in range(slabs):
            y = op.tiles + first * slabs * SLAB + (slab * height + row) * slab_words(op.form)
            left = op.width - slab * SLAB
            low, high = keep(load(x + slab * SLAB), left, 0), keep(load(x + slab * SLAB + LANES), left - LANES, 0)
            if op.form >= INT8:
                round_slab(y, low, high)
            else:
                store(y, low, LANES)
                store(y + LANES, high, LANES)


@kernel
def plan_matmul(words: Pointer, threads: int) -> int:
    op = read_matmul(words)
    bands: int = op.plan[BANDS]
    panels, span = parts(op.width, PANEL), 1
    if op.plan[MOST_TILES] == 1:
        span = ITEM_BYTES // (op.slabs * SLAB_BYTES[op.form])
    elif op.slabs > SLICE_SLABS:
        span = MAX_SPAN
    span = max(1, min(span, bands * panels // (8 * threads)))
    op.plan[SPAN] = span
    return bands * parts(panels, span)


@kernel
def matmul(words: Pointer, item: int, scratch: Pointer) -> None:
    """One band times a span of panels."""
    op = read_matmul(words)
    panels, span = parts(op.width, PANEL), op.plan[SPAN]
    spans = parts(panels, span)
    band = op.plan + FIRST_BAND + 3 * (item // spans)
    first_row, rows, first_panel = band[0], band[1], item % spans * span
    end_panel = min(panels, first_panel + span)
    tiles, slab_bytes = parts(rows, tile_rows()), SLAB_BYTES[op.form]
    panel_bytes = op.slabs * slab_bytes
    matrix = address(op.weights) + band[2] * panels * panel_bytes
    slice_slabs = op.slabs if tiles == 1 else parts(op.slabs, parts(op.slabs, SLICE_SLABS))

    for number in range(parts(op.slabs, slice_slabs)):
        first_slab = number * slice_slabs
        slabs = min(slice_slabs, op.slabs - first_slab)
        for panel in range(first_panel, end_panel):
            weights = matrix + panel * panel_bytes + first_slab * slab_bytes
            # Each tile fetches its part of what this thread is likely to read next, so memory never idles.
            ahead, ahead_bytes = weights + panel_bytes, parts(slabs * slab_bytes, tiles)
            if tiles == 1:
                ahead = weights + FETCH_DISTANCE
            elif panel == end_panel - 1:
                more = first_slab + slabs < op.slabs
                ahead = weights + slabs * slab_bytes - ((panel - first_panel) * panel_bytes if more else 0)

            # A last panel with spare columns is summed in scratch.
            columns, out = min(PANEL, op.width - panel * PANEL), op.y + first_row * op.width + panel * PANEL
            y, pitch = (address(out), 4 * op.width) if columns == PANEL else (address(scratch), 4 * PANEL)
            bias = address(op.bias + panel * PANEL) if address(op.bias) else 0
            row = 0
            for tile in range(tiles):
                height = rows * (tile + 1) // tiles - row
                x = address(op.tiles + (first_row + row) * op.slabs * SLAB + first_slab * height * slab_words(op.form))
                start, start_pitch = (y, pitch) if first_slab else (bias, 0)
                if op.form >= INT8:
                    dot_tile(op.form, height, x, weights, slabs, start, start_pitch, y, pitch, ahead, ahead_bytes)
                else:
                    matmul_tile(op.form, height, x, weights, slabs, start, start_pitch, y, pitch, ahead, ahead_bytes)
                row, y, ahead = row + height, y + height * pitch, ahead + ahead_bytes
            if columns < PANEL:
                for row in range(rows):
                    copy(scratch + row * PANEL, out + row * op.width, columns)
