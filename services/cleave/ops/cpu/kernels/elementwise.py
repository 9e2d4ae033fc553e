"""The functions of `Ops.elementwise`."""

import math

from cleave.ops.cpu.instructions import FUNCTIONS, LANES, Apply
from cleave.ops.cpu.kernels.language import (
    Pointer,
    Vector,
    address,
    exp,
    fma,
    kernel,
    larger,
    load,
    reader,
    splat,
    store,
)
from cleave.ops.cpu.kernels.rows import rows_of

ADD, SILU, GELU, GELU_TANH = map(FUNCTIONS.index, ("add", "silu", "gelu", "gelu_tanh"))

read_apply = reader(Apply)


@kernel
def evaluate(function: int, x: Vector, y: Vector, scalar: float) -> Vector:
    if function == ADD:
        return fma(y, scalar, x)
    if function == GELU:
        # The normal distribution's tail, by Abramowitz and Stegun's formula 7.1.26.
        size = larger(0.0 - x, x)
        t = 1.0 / fma(size, 0.3275911 / math.sqrt(2), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        return (larger(0.0, x) - size * (0.5 * t * series * exp(-0.5 * x * x))) * y
    if function == SILU:
        exponent = 0.0 - x
    elif function == GELU_TANH:
        exponent = fma(x * x, 0.044715, 1.0) * x * (-2 * math.sqrt(2 / math.pi))
    else:
        exponent = -1.702 * x
    return x / (1.0 + exp(exponent)) * y


@kernel
def apply(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_apply(words)
    for row in rows_of(item, op.rows[0]):
        x, other, y = op.x + row * op.pitch, op.other + row * op.pitch, op.y + row * op.width
        for index in range(0, op.width, LANES):
            second = load(other + index) if address(op.other) else splat(1)
            store(y + index, evaluate(op.function, load(x + index), second, op.scalar), op.width - index)
