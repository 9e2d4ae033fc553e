"""A model's packed weights: written to the cache folder once, and mapped by every worker."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import xxhash
from numpy.typing import NDArray

from cleave.ops.tuned.cache import make_once
from cleave.ops.tuned.instructions import FLOAT32, INT4, INT8, SLAB_BYTES
from cleave.ops.tuned.memory import Memory
from cleave.ops.tuned.packing import own_form, pack, packed_bytes

LAYOUT = 1  # raise this with any change to what `packing` writes
HEADER = struct.Struct("<4Q32x")  # form, count, outputs, inputs; a whole cache line
VOCABULARY_NAMES = ("embed", "lm_head")


@dataclass(frozen=True, eq=False)
class Packed:
    """`count` matrices [outputs, inputs]."""

    memory: Memory
    form: int
    count: int
    outputs: int
    inputs: int


class WeightStore:
    def __init__(self, cache_folder: Path, model_key: str, quantization: str | None) -> None:
        self._folder = cache_folder / "weights" / xxhash.xxh3_128_hexdigest(f"{LAYOUT} {model_key}".encode())
        self._form = {None: None, "wint8": INT8, "wint4": INT4}[quantization]

    def load(self, name: str, count: int, read: Callable[[int], NDArray[Any]], *, exact: bool = False) -> Packed:
        form = FLOAT32 if exact else self._form
        if form == INT4 and any(part in name for part in VOCABULARY_NAMES):
            form = INT8  # an error here goes straight into the logits
        path = self._folder / f"{xxhash.xxh3_128_hexdigest(name.encode())}-{'own' if form is None else form}.bin"
        make_once(path, _is_whole, lambda draft: _write(draft, form, count, read))
        # Paddle takes only writable memory. Nothing writes to it, so the pages stay shared.
        mapped = np.memmap(path, np.uint8, mode="c")
        return Packed(Memory.of(paddle.from_dlpack(mapped[HEADER.size :])), *HEADER.unpack_from(mapped.data))


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        form, count, outputs, inputs = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
    if form >= len(SLAB_BYTES):
        return False
    size: int = count * packed_bytes(form, outputs, inputs)
    return size > 0 and path.stat().st_size == HEADER.size + size


def _write(path: Path, form: int | None, count: int, read: Callable[[int], NDArray[Any]]) -> None:
    matrix = read(0)
    form, shape = own_form(matrix) if form is None else form, matrix.shape
    with path.open("wb") as file:
        file.write(HEADER.pack(form, count, *shape))
        for index in range(count):
            matrix = read(index) if index else matrix
            if matrix.shape != shape:
                raise ValueError(f"Expert {index} has the shape {matrix.shape}, and expert 0 has {shape}.")
            file.writelines(piece.data for piece in pack(matrix, form))
