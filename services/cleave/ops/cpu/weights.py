"""A model's packed weights: written to the cache folder once, and checked and mapped by every worker."""

import errno
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from cleave.ops.cache import make_once, writing_to
from cleave.ops.checks import read_alike
from cleave.ops.cpu.eviction import evict, holding
from cleave.ops.cpu.instructions import FLOAT32, INT4, INT8
from cleave.ops.cpu.memory import Region
from cleave.ops.cpu.packing import own_form, pack
from cleave.ops.paddle_tensors import borrow
from cleave.ops.sources import source_digest

# All the code that stands between a checkpoint's bytes and a packed matrix.
SOURCES = ("checkpoint/*.py", "models/**/*.py", "ops/cache.py", "ops/checks.py", "ops/cpu/*.py")
TRAILER = struct.Struct("<4Q")  # form, count, outputs, inputs
VOCABULARY_NAMES = ("embed", "lm_head")

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Packed:
    """`count` matrices [outputs, inputs]."""

    memory: Region
    form: int
    count: int
    outputs: int
    inputs: int


class WeightStore:
    """Its folder is safe from eviction for as long as it is referred to."""

    def __init__(self, cache_folder: Path, model_key: str, quantization: str | None) -> None:
        name = f"{source_digest(*SOURCES)} {model_key} {quantization}"
        self._root = cache_folder / "weights"
        self._folder = self._root / xxhash.xxh3_128_hexdigest(name.encode())
        self._form = {None: None, "wint8": INT8, "wint4": INT4}[quantization]
        held = ExitStack()
        weakref.finalize(self, held.close)
        self.with_room(lambda: held.enter_context(holding(self._folder)))

    def load(self, name: str, count: int, read: Callable[[int], NDArray[Any]], *, exact: bool = False) -> Packed:
        form = FLOAT32 if exact else self._form
        if form == INT4 and any(part in name for part in VOCABULARY_NAMES):
            form = INT8  # an error here goes straight into the logits
        path = self._folder / f"{xxhash.xxh3_128_hexdigest(name.encode())}-{'own' if form is None else form}.bin"
        content = self.with_room(partial(make_once, path, partial(_pieces, form, count, read)))
        return Packed(Region.of(borrow(np.frombuffer(content, np.uint8))), *TRAILER.unpack(content[-TRAILER.size :]))

    def trim(self, limit: int) -> None:
        with writing_to(self._root.parent):
            evict(self._root, limit)

    def with_room(self, write: Callable[[], T]) -> T:
        """For whatever writes to the cache folder. On a full disk, the weights that no worker uses make way."""
        with writing_to(self._root.parent):
            try:
                return write()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
            evict(self._root, 0)
            return write()


def _pieces(form: int | None, count: int, read: Callable[[int], NDArray[Any]]) -> Iterator[bytes | memoryview]:
    for matrix in read_alike(count, read):
        form = own_form(matrix) if form is None else form
        yield from (piece.data for piece in pack(matrix, form))
    yield TRAILER.pack(form, count, *matrix.shape)
