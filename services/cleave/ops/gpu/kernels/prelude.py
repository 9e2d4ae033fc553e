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


def _intrinsic(function: Function) -> Function:
    """Python that runs while a kernel compiles. In the interpreter it gets no `_semantic`."""
    setattr(function, tl.core.TRITON_BUILTIN, True)
    return function


def _is_hopper_or_later(semantic: Any) -> bool:
    return semantic is not None and int(semantic.builder.options.arch.removeprefix("sm")) >= 90


@_intrinsic
def begin(_semantic: Any = None) -> None:
    """Waits for the kernel before this one, and lets the next one start up. Nothing is read or written before it."""
    if _is_hopper_or_later(_semantic):
        cuda.gdc_wait(_semantic=_semantic)
        cuda.gdc_launch_dependents(_semantic=_semantic)


@_intrinsic
def prefetch(addresses: tl.tensor, count: tl.constexpr, _semantic: Any = None) -> None:
    """Asks for `count` numbers at each address to be brought into the L2 cache. Allowed before `begin`."""
    if _is_hopper_or_later(_semantic):
        size = count.value * addresses.dtype.element_ty.primitive_bitwidth // 8
        code = f"cp.async.bulk.prefetch.L2.global [$1], {size}; // $0"
        tl.inline_asm_elementwise(code, "=r,l", [addresses], tl.int32, is_pure=False, pack=1, _semantic=_semantic)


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
