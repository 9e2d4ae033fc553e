"""Compiles launches to machine code. It takes no GPU, no C compiler and no tensor library."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cleave.ops.device import DeviceError, Launch
from cleave.ops.gpu.driver.arguments import ALIGNMENT, Pointer, Tiles
from cleave.ops.gpu.driver.cache import CheckedCache

CONSTANT = "constexpr"

triton.knobs.cache.manager_class = CheckedCache


class Variant(NamedTuple):
    """What a launch's machine code depends on."""

    kernel: Any
    parameters: tuple[tuple[str, str, Any], ...]  # a name, a type, and the value if it is a constant
    warps: int
    stages: int


class Binary(NamedTuple):
    name: str
    code: bytes
    threads: int
    shared_bytes: int
    tensor_maps: list[dict[str, Any]]  # one for each `Tiles`


@cache
def annotations(kernel: Any) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(kernel.fn).parameters.items()}


def variant_of(launch: Launch) -> Variant:
    parameters: list[tuple[str, str, Any]] = []
    for name, annotation in annotations(launch.kernel).items():
        value = launch.arguments[name]
        if value is None or annotation is tl.constexpr:
            parameters.append((name, CONSTANT, value))
        else:
            parameters.append((name, "i64" if annotation is tl.int64 else _type(value), None))
    return Variant(launch.kernel, tuple(parameters), launch.warps, launch.stages)


def compile_variant(variant: Variant, capability: int, shared_limit: int) -> Binary:
    """With fewer stages where shared memory is short, which changes no result."""
    source = ASTSource(
        variant.kernel,
        {name: kind for name, kind, _ in variant.parameters},
        {name: value for name, kind, value in variant.parameters if kind == CONSTANT},
        {
            (index,): [["tt.divisibility", ALIGNMENT]]
            for index, (_, kind, _) in enumerate(variant.parameters)
            if kind.startswith("*")
        },
    )
    for stages in range(variant.stages, 0, -1):
        # Left to itself, the compiler might fuse a product with a sum in one variant and not in another.
        options = {"num_warps": variant.warps, "num_stages": stages, "enable_fp_fusion": False}
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        facts = compiled.metadata
        if facts.shared <= shared_limit:
            return Binary(facts.name, compiled.kernel, 32 * facts.num_warps, facts.shared, facts.tensordesc_meta or [])
    raise DeviceError(f"The kernel {source.name} needs more shared memory than this GPU's {shared_limit} bytes.")


def _type(value: Pointer | Tiles | float) -> str:
    if isinstance(value, Pointer):
        return f"*{value.kind}"
    if isinstance(value, Tiles):
        return f"tensordesc<{value.pointer.kind}[{value.tile[0]}, {value.tile[1]}]>"
    return "fp32" if isinstance(value, float) else "i32"
