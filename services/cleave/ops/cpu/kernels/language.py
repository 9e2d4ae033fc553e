"""What the kernels add to Numba: vectors, pointers, records, atomics and calls to native functions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, get_args

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from cleave.ops.cpu.instructions import LANES

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")
Vector = Any  # LANES floats
Pointer = Any

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()


class VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(F32, LANES))


VECTOR, INT, FLOAT, VOID = VectorType("vector"), types.int64, types.float32, types.none
FLOATS, WORDS = types.CPointer(FLOAT), types.CPointer(INT)
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compiled without fast-math, so that nothing reorders a sum or fuses a product unasked."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def _declare(key: Any, signature: Callable[..., Any]) -> None:
    def generic(_: Any, arguments: Any, keywords: Any) -> Any:
        return signature(*arguments)

    infer_global(key, types.Function(type("Template", (AbstractTemplate,), {"key": key, "generic": generic})))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *values)` callable from kernels, without its first argument."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is VOID else value

        _declare(emit, lambda *_: result(*parameters))
        lower_builtin(emit, *parameters)(lower)
        return emit

    return define


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def native(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of the C library or of `tiles`, which is linked in later."""
    if not llvm.address_of_symbol(name):
        llvm.add_symbol(name, 1)  # Numba links what it compiles, though nothing runs in this process
    returned = ir.VoidType() if result is VOID else ir.IntType(result.bitwidth)
    return primitive(result, *parameters)(lambda builder, *values: call(builder, name, returned, *values))


def constant(element: Any, value: float, lanes: int = LANES) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, 0, lanes))


def shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """The given lanes of `a` and `b` laid end to end."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


# Vectors. A number beside a vector stands for that number in every lane.


def _lanewise(key: Any, count: int, emit: Callable[..., Any]) -> None:
    def signature(*arguments: Any) -> Any:
        if VECTOR not in arguments:
            return None
        return VECTOR(*(VECTOR if argument == VECTOR else FLOAT for argument in arguments))

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return emit(builder, *(broadcast(builder, value) if value.type == F32 else value for value in values))

    _declare(key, signature)
    for scalars in range(2**count - 1):
        lower_builtin(key, *(FLOAT if scalars >> index & 1 else VECTOR for index in range(count)))(lower)


def lanewise(emit: Callable[..., Any]) -> Callable[..., Vector]:
    _lanewise(emit, emit.__code__.co_argcount - 1, emit)
    return emit


_lanewise(operator.add, 2, ir.IRBuilder.fadd)
_lanewise(operator.sub, 2, ir.IRBuilder.fsub)
_lanewise(operator.mul, 2, ir.IRBuilder.fmul)
_lanewise(operator.truediv, 2, ir.IRBuilder.fdiv)


@lanewise
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return fused(builder, a, b, c)


@lanewise
def larger(builder: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@lanewise
def smaller(builder: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@lanewise
def exp(builder: Any, x: Any) -> Any:
    """To about one unit in the last place. Cut to 0 below e^-60 and held at e^60, which keeps denormals away."""

    def of(value: float) -> Any:
        return constant(F32, value)

    vanishes = builder.fcmp_ordered("<", x, of(-60))
    x = builder.select(builder.fcmp_ordered(">", x, of(60)), of(60), x)
    # Adding 1.5 * 2^23 rounds to a whole number, which then lies in the low bits.
    shifted = fused(builder, x, of(1.4426950408889634), of(12582912.0))
    power = builder.fsub(shifted, of(12582912.0))
    rest = fused(builder, power, of(2.1219444005469057e-4), fused(builder, power, of(-0.693359375), x))
    series = of(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = fused(builder, series, rest, of(coefficient))
    exponent = builder.add(builder.bitcast(shifted, ir.VectorType(I32, LANES)), constant(I32, 127))
    factor = builder.bitcast(builder.shl(exponent, constant(I32, 23)), x.type)
    return builder.select(vanishes, of(0), builder.fmul(series, factor))


def fold(builder: Any, vector: Any, join: Callable[..., Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = join(builder, *(shuffle(builder, vector, vector, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(vector, I32(0))


@primitive(FLOAT, VECTOR)
def total(builder: Any, vector: Any) -> Any:
    return fold(builder, vector, ir.IRBuilder.fadd)


@primitive(FLOAT, VECTOR)
def largest(builder: Any, vector: Any) -> Any:
    return fold(builder, vector, larger)


@primitive(VECTOR, FLOAT)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value)


@primitive(VECTOR, VECTOR, INT, FLOAT)
def keep(builder: Any, vector: Any, count: Any, filler: Any) -> Any:
    """The first `count` lanes, and `filler` in the others."""
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    kept = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))
    return builder.select(kept, vector, broadcast(builder, filler))


def _vector_at(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(F32, LANES).as_pointer())


@primitive(VECTOR, FLOATS)
def load(builder: Any, pointer: Any) -> Any:
    """May read past the end of a row: every buffer has room to spare behind it."""
    return builder.load(_vector_at(builder, pointer), align=4)


@primitive(VOID, FLOATS, VECTOR, INT)
def store(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    """Writes at most `count` lanes."""
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(vector, _vector_at(builder, pointer), align=4)
        with part, cgutils.for_range(builder, count) as lane:
            builder.store(builder.extract_element(vector, lane.index), builder.gep(pointer, [lane.index]))


@primitive(VOID, INT, VECTOR)
def store_halves(builder: Any, address: Any, vector: Any) -> None:
    halves = ir.VectorType(ir.HalfType(), LANES)
    builder.store(builder.fptrunc(vector, halves), builder.inttoptr(address, halves.as_pointer()), align=2)


# Pointers.

_declare(operator.add, lambda a, b: a(a, INT) if isinstance(a, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, INT)(lambda _, builder, __, values: builder.gep(values[0], values[1:]))


def _from_address(element: Any, llvm_element: Any) -> Callable[..., Pointer]:
    return primitive(types.CPointer(element), INT)(
        lambda builder, address: builder.inttoptr(address, llvm_element.as_pointer())
    )


floats_at = _from_address(FLOAT, F32)
words_at = _from_address(INT, I64)
halves_at = _from_address(types.int16, ir.IntType(16))


def fetch_line(builder: Any, address: Any, level: int) -> None:
    """Into that level of the cache. Any address is harmless."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


prefetch = primitive(VOID, INT)(lambda builder, address: fetch_line(builder, address, 2))


def _address(_: Any, pointer: Any) -> Any:
    return INT(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


address: Callable[[Pointer], int] = intrinsic(_address)


def reader(record: type[Record]) -> Callable[[Pointer], Record]:
    """The function that reads a record of this type from its words."""
    scalars = {int: INT, float: types.float64}
    fields = [
        scalars.get(hint) or types.CPointer(getattr(types, get_args(hint)[1]))
        for hint in record.__annotations__.values()
    ]
    result = types.NamedTuple(fields, record)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = (builder.gep(values[0], [I64(index)]) for index in range(len(fields)))
        kinds = (context.get_value_type(field).as_pointer() for field in fields)
        loaded = [builder.load(builder.bitcast(word, kind)) for word, kind in zip(words, kinds, strict=True)]
        return context.make_tuple(builder, result, loaded)

    def read(words: Pointer) -> Record:
        raise TypeError("Only a kernel can read a record.")

    _declare(read, lambda _: result(WORDS))
    lower_builtin(read, WORDS)(lower)
    return read


# Atomics.


@primitive(INT, WORDS)
def atomic_load(builder: Any, word: Any) -> Any:
    return builder.load_atomic(word, "seq_cst", 8)


@primitive(VOID, WORDS, INT)
def publish(builder: Any, word: Any, value: Any) -> None:
    """Whoever sees `value` also sees all that this thread wrote before it."""
    builder.store_atomic(value, word, "release", 8)


@primitive(INT, WORDS, INT)
def atomic_add(builder: Any, word: Any, value: Any) -> Any:
    """Gives the old value."""
    return builder.atomic_rmw("add", word, value, "seq_cst")


@primitive(INT, WORDS, INT)
def exchange(builder: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", word, value, "seq_cst")


@kernel
def parts(count: int, size: int) -> int:
    """How many parts of `size` hold `count`."""
    return (count + size - 1) // size
