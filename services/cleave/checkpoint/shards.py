"""A checkpoint's safetensors files: which they are, what each holds, and reading one tensor at a time."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from cleave.checkpoint.files import Section, parse, read_json
from cleave.errors import StartupError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# Paddle has no NumPy type for bfloat16, and saves its bits as U16.
_FLOATS = {"BF16": "bfloat16", "U16": "bfloat16", "F16": "float16", "F32": "float32"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Index(Section):
    weight_map: dict[str, str]


class _Entry(Section):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies."""

    name: str
    path: Path
    offset: int
    size: int  # bytes
    dtype: str
    shape: tuple[int, ...]
    written: int  # the file's modification time when its header was read, in nanoseconds

    def float_type(self) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16. It is slow to import, and front ends never get here.

        if self.dtype not in _FLOATS:
            raise StartupError(
                f"The tensor {self.name} in {self.path.name} is {self.dtype}. Only bfloat16, float16 and float32 "
                "checkpoints are supported, not quantized ones."
            )
        dtype = np.dtype(_FLOATS[self.dtype])
        if math.prod(self.shape) * dtype.itemsize != self.size:
            raise StartupError(f"{self.path} is damaged: the size of {self.name} does not match its shape.")
        return dtype

    def rows(self, rows: range) -> "Stored":
        """A slice along the first axis."""
        pitch = self.size // self.shape[0]
        offset, shape = self.offset + rows.start * pitch, (len(rows), *self.shape[1:])
        return replace(self, offset=offset, size=len(rows) * pitch, shape=shape)

    def at(self, index: int) -> "Stored":
        """One entry along the first axis."""
        return replace(self.rows(range(index, index + 1)), shape=self.shape[1:])

    def read(self) -> NDArray[Any]:
        """Copied, not mapped: the pages of a mapped shard would count against the process until the shard closed."""
        dtype, count = self.float_type(), math.prod(self.shape)
        try:
            array = np.fromfile(self.path, dtype, count, offset=self.offset)
            if self.path.stat().st_mtime_ns != self.written:
                raise StartupError(f"{self.path} changed while it was read.")
        except OSError as error:
            raise StartupError(f"Cannot read {self.path}: {error.strerror}.") from None
        if array.size != count:
            raise StartupError(f"{self.path} was cut short while {self.name} was read.")
        return array.reshape(self.shape)


def shard_names(folder: Path, files: Collection[str], model: str) -> list[str]:
    """The weight files of a model that has `files`, whether or not they have been downloaded to `folder`."""
    if SINGLE in files:
        return [SINGLE]
    if (index := read_json(folder / INDEX)) is None:
        if any(name.endswith(".safetensors") and name.startswith("model-") for name in files):
            raise StartupError(f"{model} has shards, but {INDEX} is missing.")
        raise StartupError(
            f"{model} has no {SINGLE} or {INDEX}. Only safetensors weights are supported: "
            "not .bin, .pdparams, .gguf or a lone adapter."
        )
    names = sorted(set(parse(_Index, index, INDEX).weight_map.values()))
    for name in names:
        if name not in files or PurePosixPath(name).name != name:
            raise StartupError(f"The shard {name!r} of {model} is missing; {INDEX} lists it.")
    return names


def list_tensors(shards: Sequence[Path]) -> dict[str, Stored]:
    """Reads only the headers."""
    return {tensor.name: tensor for path in shards for tensor in _read_header(path)}


def find_tensor(stored: Mapping[str, Stored], name: str, *shape: int) -> Stored:
    if name not in stored:
        raise StartupError(f"The checkpoint lacks the tensor {name}.")
    tensor = stored[name]
    tensor.float_type()
    if tensor.shape != shape:
        raise StartupError(
            f"The tensor {name} in {tensor.path.name} has the shape {list(tensor.shape)}, "
            f"but config.json calls for {list(shape)}."
        )
    return tensor


def _read_header(path: Path) -> list[Stored]:
    try:
        stat = path.stat()
        with path.open("rb") as file:
            first = file.read(8)
            length = int.from_bytes(first, "little")
            if first == b"version ":
                raise StartupError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
            header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise StartupError(f"{path} is truncated or is not a safetensors file. Download it again.")
    header.pop("__metadata__", None)
    tensors = []
    for name, fields in header.items():
        entry = parse(_Entry, fields, f"{path}: {name}")
        start, end = entry.data_offsets
        tensors.append(Stored(name, path, 8 + length + start, end - start, entry.dtype, entry.shape, stat.st_mtime_ns))
    whole = max((tensor.offset + tensor.size for tensor in tensors), default=0)
    if (size := stat.st_size) < whole:
        raise StartupError(f"{path} is truncated: it has {size:,} of {whole:,} bytes. Download it again.")
    return tensors
