"""Turns a matrix [out, in] into the panels that the kernels read.

A slab holds SLAB inputs of a panel's PANEL outputs, input by input. A "pair row" is 16 words, of which word j has
output j in bfloat16 in its low half and output j + 16 in its high half.

- float32, float16: the numbers in order.
- bfloat16: a pair row for each input.
- int8: a pair row of scales, then 32 words for every 4 inputs. Byte i of word j is the level of input i for output j.
  A weight is (level - 128) * scale.
- int4: pair rows of scales and of lows, then 16 words for every 4 inputs. Nibble 2 * i + h of word j is the level of
  input i for output j + 16 * h. A weight is low + level * scale.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from cleave.ops.base import Floats
from cleave.ops.cpu.instructions import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, LANES, PANEL, SLAB

PIECE = 1 << 18  # weights packed at a time
Bytes = NDArray[np.uint8]


def own_form(matrix: NDArray[Any]) -> int:
    """The form that holds the matrix as it is."""
    return {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(matrix.dtype.name, FLOAT32)


def pack(matrix: NDArray[Any], form: int) -> Iterator[Bytes]:
    """The packed bytes, a few panels at a time."""
    rows = PANEL * max(1, PIECE // (PANEL * matrix.shape[1]))
    for start in range(0, len(matrix), rows):
        piece = matrix[start : start + rows]
        # Inputs are padded with their neighbour, which leaves a slab's range alone; their activations are zero.
        piece = np.pad(piece, ((0, -len(piece) % PANEL), (0, -piece.shape[1] % SLAB)), mode="edge")
        slabs = piece.reshape(-1, PANEL, piece.shape[1]).transpose(0, 2, 1).reshape(-1, SLAB, PANEL)
        if form == BFLOAT16:
            yield _pair_rows(slabs)
        elif form == INT8:
            yield _int8(np.ascontiguousarray(slabs, np.float32))
        elif form == INT4:
            yield _int4(np.ascontiguousarray(slabs, np.float32))
        else:
            yield _bytes(slabs.astype(np.float16 if form == FLOAT16 else np.float32, copy=False))


def _bytes(slabs: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(slabs).reshape(len(slabs), -1).view(np.uint8)


def _pair_rows(slabs: NDArray[Any]) -> Bytes:
    bits = slabs.astype(bfloat16, copy=False).view(np.uint16).astype(np.uint32)
    return _bytes(bits[..., :LANES] | bits[..., LANES:] << 16)


def _rounded(values: Floats) -> Floats:
    return values.astype(bfloat16).astype(np.float32)


def _levels(values: Floats, scales: Floats, lowest: int, highest: int) -> Floats:
    levels: Floats = np.clip(np.rint(values / np.where(scales == 0, 1, scales)), lowest, highest)
    return levels


def _int8(slabs: Floats) -> Bytes:
    scales = _rounded(np.abs(slabs).max(axis=1, keepdims=True) / 127)
    levels = (_levels(slabs, scales, -127, 127) + 128).astype(np.uint8)
    return np.hstack([_pair_rows(scales), _bytes(levels.reshape(len(slabs), -1, 4, PANEL).transpose(0, 1, 3, 2))])


def _int4(slabs: Floats) -> Bytes:
    lows = _rounded(slabs.min(axis=1, keepdims=True))
    scales = _rounded((slabs.max(axis=1, keepdims=True) - lows) / 15)
    levels = _levels(slabs - lows, scales, 0, 15)
    nibbles = levels.astype(np.uint32).reshape(len(slabs), SLAB // 4, 8, LANES)
    words = np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32)[:, None], axis=2)
    return np.hstack([_pair_rows(scales), _pair_rows(lows), _bytes(words)])
