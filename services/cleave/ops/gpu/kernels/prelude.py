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
    """Rows of bfloat16 are padded to 16 bytes, as a matmul loads them in tiles."""
    if matrix.dtype.element_ty == tl.bfloat16:
        return matrix + row.to(tl.int64) * ((WIDTH + 7) // 8 * 8) + column
    else:  # noqa: RET505  # Triton compiles on past a return
        return matrix + row.to(tl.int64) * WIDTH + column


@jit
def evaluate(FUNCTION: tl.constexpr, x: tl.tensor, y: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    """The functions of `Ops.elementwise`, also for the kernels that fuse one in."""
    if FUNCTION == "add":
        result = tl.fma(y, scalar, x)
    elif FUNCTION == "gelu":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)) * y
    elif FUNCTION == "gelu_tanh":
        result = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))) * y
    elif FUNCTION == "quick_gelu":
        result = x / (1 + tl.exp(-1.702 * x)) * y
    else:
        result = x / (1 + tl.exp(-x)) * y
    return result
