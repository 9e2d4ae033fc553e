"""What a kernel takes beside plain numbers, and the arithmetic of its grid."""

from dataclasses import dataclass
from typing import Literal

from cleave.ops.device import Buffer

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


# Triton has these two as well, but a call of its own takes ten times as long.
def cdiv(number: int, divisor: int) -> int:
    return -(-number // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
