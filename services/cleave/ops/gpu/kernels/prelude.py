"""What every kernel is written with."""

from collections.abc import Callable
from typing import Any, TypeVar

import triton
import triton.language as tl
from triton.language.extra import cuda

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    kernel: Function = triton.jit(function)
    return kernel


def begin(_semantic: Any = None) -> None:
    """Waits for the kernel before this one, and lets the next one start up. Nothing is read or written before it.

    This runs while a kernel compiles. In the interpreter it gets no `_semantic`.
    """
    if _semantic is not None and int(_semantic.builder.options.arch.removeprefix("sm")) >= 90:
        cuda.gdc_wait(_semantic=_semantic)
        cuda.gdc_launch_dependents(_semantic=_semantic)


setattr(begin, tl.core.TRITON_BUILTIN, True)


@jit
def at(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows of bfloat16 are padded to 16 bytes, as a product loads them in tiles."""
    if matrix.dtype.element_ty == tl.bfloat16:
        return matrix + row.to(tl.int64) * ((WIDTH + 7) // 8 * 8) + column
    else:  # noqa: RET505  # Triton compiles on past a return
        return matrix + row.to(tl.int64) * WIDTH + column


@jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif NAME == "quick_gelu":
        y = x / (1 + tl.exp(-1.702 * x))
    else:
        y = x / (1 + tl.exp(-x))
    return y
