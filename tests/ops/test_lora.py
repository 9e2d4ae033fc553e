"""`Ops.lora_linear` against float64, and its invariance. `tests/gpu` runs it on the GPU."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.ops.base import Batch, Lora, LowRank, Routing
from cleave.ops.reference.ops import ReferenceOps
from tests.ops import maths
from tests.ops.maths import assert_near, ints, normal, rounded, run

OUTPUTS, RANK = 601, 128
# By slot, each update's first output, outputs and rank. Slot 2 leaves this layer alone.
SHAPES = {0: [(0, 601, 16)], 1: [(3, 21, 1), (24, 500, 37), (590, 11, 8)], 2: [], 5: [(100, 64, 128)]}
RUNS = [(0, 1, 1), (1, 3, 0), (5, 42, 1), (42, 45, 2), (45, 50, 5), (51, 54, 0)]
ROWS = 56


def updates(inputs):
    return {
        slot: [
            LowRank(first, normal(first, rank, inputs, scale=inputs**-0.5), normal(slot, outputs, rank, scale=0.2))
            for first, outputs, rank in shapes
        ]
        for slot, shapes in SHAPES.items()
    }


def layer(ops, inputs):
    """The second of two, as a function of rows and their adapters."""
    matrix, bias = normal(0, OUTPUTS, inputs, dtype=bfloat16, scale=inputs**-0.5), normal(1, OUTPUTS)
    other = [LowRank(0, normal(7, 3, 9), normal(8, 5, 3))]
    slots = {slot: ops.load_adapter([other, own]) for slot, own in updates(inputs).items()}
    weight = ops.load_matrix(f"w{inputs}", lambda: matrix)

    def apply(x, runs):
        if runs is None:
            return run(ops, "linear", x, weight, bias).copy()
        return run(ops, "lora_linear", x, weight, bias, Lora(slots, 1, RANK), Batch.of_rows(len(x), ints(runs))).copy()

    return apply


@pytest.mark.parametrize("inputs", [31, 1100])
def test_each_row_gets_its_own_adapter(ops, inputs):
    apply, x, added = layer(ops, inputs), normal(2, ROWS, inputs), np.zeros((ROWS, OUTPUTS))
    operand = rounded if ops.device else np.asarray
    for start, stop, slot in RUNS:
        for first, a, b in updates(inputs)[slot]:
            hidden = operand(x[start:stop]).astype(float) @ operand(a).astype(float).T
            added[start:stop, first : first + len(b)] = hidden @ operand(b).astype(float).T
    adapted, plain = apply(x, RUNS), apply(x, None)
    assert_array_equal(adapted[added == 0], plain[added == 0])
    if ops.device:  # which also rounds between the two matmuls
        assert_near(adapted - plain, added, 2**-8)
    else:
        assert_allclose(adapted - plain, added, atol=3e-5)


def test_a_row_has_the_same_bits_alone_and_among_other_adapters(ops):
    if isinstance(ops, ReferenceOps):
        pytest.skip("It is not batch-invariant.")
    apply, x = layer(ops, 600), normal(2, ROWS, 600)
    together = apply(x, RUNS)
    for start, stop, slot in RUNS:
        assert_array_equal(apply(x[stop - 1 : stop], [(0, 1, slot)]), together[stop - 1 : stop])
        assert_array_equal(apply(x[start:stop], [(0, stop - start, slot)]), together[start:stop])
    assert_array_equal(apply(x[5:42], [(row, row + 1, 1) for row in range(37)]), together[5:42])


def test_each_row_s_experts_get_its_adapter(ops):
    count, width, inner, top_k, runs = 5, 50, 36, 2, [(0, 3, 1), (4, 6, 0)]
    stacks = [normal(0, count, *shape, dtype=bfloat16, scale=0.2) for shape in ((2 * inner, width), (width, inner))]
    x, logits, slots, expected = normal(2, 7, width), normal(3, 7, count), {}, {}
    for slot, rank in enumerate((3, 20)):
        layers, merged = [[]], [stack.astype(float) for stack in stacks]
        for seed, matrix in enumerate([*merged[0], *merged[1]]):
            a, b = normal(seed, rank, matrix.shape[1], scale=0.2), normal(slot + seed, len(matrix) - 4, rank, scale=0.2)
            layers.append([LowRank(4, a, b)] if seed != slot else [])
            matrix[4:] += b @ a * (seed != slot)
        slots[slot], expected[slot] = ops.load_adapter(layers), maths.experts(x, logits, 0, top_k, True, *merged)
    weights = [ops.load_experts(name, count, stack.__getitem__) for name, stack in zip("ud", stacks, strict=True)]

    def apply(rows, runs=None):
        lora = (Batch.of_rows(len(x[rows]), ints(runs)), Lora(slots, 1, 64)) if runs else ()
        return run(ops, "experts", x[rows], logits[rows], Routing(top_k, True), *weights, *lora).copy()

    together = apply(slice(None), runs)
    for start, stop, slot in runs:
        assert_near(together[start:stop], expected[slot][start:stop], 2**-5 if ops.device else 1e-5)
    if not isinstance(ops, ReferenceOps):
        assert_array_equal(together[[3, 6]], apply([3, 6]))
        assert_array_equal(together[[2, 5]], apply([2, 5], [(0, 1, 1), (1, 2, 0)]))


@pytest.mark.parametrize("runs", [[(0, 5, 0)], [(-1, 1, 0)], [(0, 2, 0), (1, 3, 1)], [(0, 1, 3)]])
def test_runs_that_would_lead_a_kernel_astray_are_refused(ops, runs):
    with pytest.raises(ValueError, match="adapter"):
        layer(ops, 31)(normal(2, 4, 31), runs)
