"""One call of a Triton kernel, described in full, so that it can be compiled, run, or kept for a graph."""

from dataclasses import dataclass
from typing import Any, Literal

from cleave.ops.gpu.device import Buffer

Kind = Literal["fp64", "fp32", "bf16", "fp16", "i64", "i32", "i8", "u8"]
BYTES: dict[Kind, int] = {"fp64": 8, "fp32": 4, "bf16": 2, "fp16": 2, "i64": 8, "i32": 4, "i8": 1, "u8": 1}
ALIGNMENT = 16  # bytes; the compiler counts on it for every pointer


@dataclass(frozen=True, slots=True)
class Pointer:
    buffer: Buffer
    kind: Kind

    def __post_init__(self) -> None:
        if self.buffer.address % ALIGNMENT:
            raise ValueError(f"A kernel's pointer must be a multiple of {ALIGNMENT}.")


@dataclass(frozen=True, slots=True)
class Tiles:
    """A matrix that the copy engine of sm_90 and later loads by tiles, with zeros past its edges."""

    pointer: Pointer
    shape: tuple[int, int]
    pitch: int  # numbers from one row to the next
    tile: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Launch:
    """A number is 32 bits wide, unless its parameter is annotated as `tl.int64` or `tl.constexpr`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # None is a constant too
    warps: int = 4
    stages: int = 3


# Triton has these two as well, but a call of its own takes ten times as long.
def cdiv(number: int, divisor: int) -> int:
    return -(-number // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
