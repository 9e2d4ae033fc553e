"""Hands a checkpoint's tensors to `Ops` one at a time, after checking their names and shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.progress import Advance
from cleave.checkpoint.shards import Stored
from cleave.errors import StartupError
from cleave.ops.base import Floats, Ops, Tensor, Weight


@dataclass(frozen=True)
class Linear:
    ops: Ops
    weight: Weight
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. Shapes are given as PyTorch has them: a matrix is [out, in]."""

    ops: Ops
    stored: Mapping[str, Stored]
    advance: Advance
    prefix: str = ""
    transposed: bool = False  # linear layers are stored [in, out], as Paddle has them

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def under_any(self, *names: str) -> "Weights":
        """For parts whose name has changed between releases: the first that holds tensors, or else the first."""
        for part in map(self.under, names):
            if any(name.startswith(part.prefix) for name in self.stored):
                return part
        return self.under(names[0])

    def find(self, name: str, *shape: int) -> Stored:
        """A tensor to be read, now or when `Ops` asks. It counts as loaded."""
        name = self.prefix + name
        if name not in self.stored:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        tensor = self.stored[name]
        tensor.float_type()
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {name} in {tensor.path.name} has the shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}."
            )
        self.advance(tensor.size)
        return tensor

    def array(self, name: str, *shape: int) -> Floats:
        return self.find(name, *shape).read().astype(np.float32)

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensors.from_numpy(self.array(name, size))

    def table(self, name: str, rows: int, width: int) -> Weight:
        """An embedding, which Paddle stores as PyTorch does."""
        return self.ops.load_matrix(self.prefix + name, self.find(f"{name}.weight", rows, width).read)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False, exact: bool = False) -> Linear:
        return self.fused({name: outputs}, inputs, bias=bias, exact=exact)

    def fused(self, parts: Mapping[str, int], inputs: int, *, bias: bool = False, exact: bool = False) -> Linear:
        """Several linear layers over one input as one; `parts` gives each one's name and outputs."""
        weight = self.ops.load_matrix(self.prefix + "+".join(parts), self.reader(parts, inputs), exact=exact)
        if not bias:
            return Linear(self.ops, weight)
        biases = [self.array(f"{name}.bias", outputs) for name, outputs in parts.items()]
        return Linear(self.ops, weight, self.ops.tensors.from_numpy(np.concatenate(biases)))

    def reader(self, parts: Mapping[str, int], inputs: int) -> Callable[[], NDArray[Any]]:
        """Checks the matrices now, and reads them as one [all outputs, inputs] when called."""
        tensors = [
            self.find(f"{name}.weight", *((inputs, outputs) if self.transposed else (outputs, inputs)))
            for name, outputs in parts.items()
        ]

        def read() -> NDArray[Any]:
            arrays = [tensor.read().T if self.transposed else tensor.read() for tensor in tensors]
            return np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))

        return read

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Weight:
        """Experts that are stored as one tensor."""
        return self.ops.load_experts(self.prefix + name, count, self.find(name, count, outputs, inputs).read)
