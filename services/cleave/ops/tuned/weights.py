"""A model's packed weights: written to the cache folder once, and mapped by every worker."""

import mmap
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from cleave.ops.paddle_tensors import borrow
from cleave.ops.tuned.cache import make_once
from cleave.ops.tuned.instructions import FLOAT32, INT4, INT8, SLAB_BYTES
from cleave.ops.tuned.memory import Memory
from cleave.ops.tuned.packing import own_form, pack, packed_bytes

LAYOUT = 2  # raise this with any change to what `packing` writes
TRAILER = struct.Struct("<4Q")  # form, count, outputs, inputs
# Bytes. Linux caches a file in pieces as large as its writes, and a step reads huge pages much faster than small ones.
HUGE_PAGE = 2 << 20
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
        with path.open("rb") as file:
            # Paddle takes only writable memory. Nothing writes to it, so the pages stay shared.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            shape = _trailer(file)
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel without huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
        return Packed(Memory.of(borrow(np.frombuffer(mapping, np.uint8))), *shape)


def _trailer(file: BinaryIO) -> tuple[int, ...]:
    file.seek(-TRAILER.size, os.SEEK_END)
    return TRAILER.unpack(file.read())


def _is_whole(path: Path) -> bool:
    if (size := path.stat().st_size - TRAILER.size) <= 0:
        return False
    with path.open("rb") as file:
        form, count, outputs, inputs = _trailer(file)
    return form < len(SLAB_BYTES) and size == count * packed_bytes(form, outputs, inputs)


def _write(path: Path, form: int | None, count: int, read: Callable[[int], NDArray[Any]]) -> None:
    matrix = read(0)
    form, shape, unwritten = own_form(matrix) if form is None else form, matrix.shape, bytearray()
    with path.open("wb") as file:
        for index in range(count):
            matrix = read(index) if index else matrix
            if matrix.shape != shape:
                raise ValueError(f"Expert {index} has the shape {matrix.shape}, and expert 0 has {shape}.")
            for piece in pack(matrix, form):
                unwritten += piece.data
                while len(unwritten) >= HUGE_PAGE:
                    file.write(unwritten[:HUGE_PAGE])
                    del unwritten[:HUGE_PAGE]
        file.write(unwritten + TRAILER.pack(form, count, *shape))
