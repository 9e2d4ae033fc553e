"""What only the GPU backend does: its forms of weights, fusion, and tokens that never left the device."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.ops.base import Routing
from tests.ops import maths
from tests.ops.maths import Model, assert_near, batch_of, ints, normal, rounded, run


def test_an_exact_matrix_keeps_sixteen_bits(gpu_ops):
    ops, matrix, x = gpu_ops(quantization="wint8"), normal(0, 7, 300), normal(1, 20, 300)
    y = run(ops, "linear", x, ops.load_matrix("router", lambda: matrix, exact=True))
    assert_near(y, rounded(x).astype(float) @ matrix.T, 2e-5)


@pytest.mark.parametrize("rows", [1, 40, 700])
def test_wint8_rounds_each_line_to_its_own_scale(gpu_ops, rows):
    ops, x = gpu_ops(quantization="wint8"), normal(1, rows, 328)
    levels = np.random.default_rng(0).integers(-127, 128, (70, 328))
    levels[:, 5], levels[9] = 127, 0
    matrix = levels * 2.0 ** np.arange(-40, 30)[:, None]
    jittered = np.where(np.abs(levels) < 127, matrix * (1 + 0.4 / np.maximum(np.abs(levels), 1)), matrix)
    weight = ops.load_matrix("w", lambda: jittered.astype(np.float32))
    scales = 2.0 ** np.arange(-40, 30)
    assert_allclose(run(ops, "linear", x, weight) / scales, rounded(x).astype(float) @ levels.T, atol=0.01)
    assert_array_equal(run(ops, "embed", weight, batch_of(([69, 9, 0], [0], 0, 3))), matrix[[69, 9, 0]])


@pytest.mark.parametrize("name", maths.ACTIVATIONS)
def test_a_gate_and_a_residual_fuse_into_their_matmuls(ops, name):
    up, down = normal(0, 2 * 77, 50, dtype=bfloat16, scale=0.2), normal(1, 50, 77, dtype=bfloat16, scale=0.2)
    x, bias = normal(2, 21, 50), normal(3, 2 * 77)
    gate, through = np.split(rounded(x) @ up.astype(float).T + bias, 2, axis=1)
    expected = x + 0.3 * (maths.ACTIVATIONS[name](gate) * through) @ down.astype(float).T
    given = ops.tensors.from_numpy(x)
    hidden = ops.gate(ops.linear(given, ops.load_matrix("up", lambda: up), ops.tensors.from_numpy(bias)), name)
    assert_near(run(ops, "add", given, ops.linear(hidden, ops.load_matrix("down", lambda: down)), 0.3), expected, 3e-3)


def test_embed_scales_tokens_and_places_media_and_drawn_tokens(ops):
    table, media = normal(0, 70, 45, dtype=bfloat16), normal(1, 3, 45)
    ops.device.main.copy(ops.drawn, ops.device.upload(ints([7, 8, 60])))
    batch = batch_of(([69, -3, 5, 5, -1, 16, 31], [0], 0, 7), media_rows=ints([2, 3, 6]), media=media)
    expected = table[[69, 60, 5, 5, 7, 16, 31]].astype(np.float32) * 12
    expected[[2, 3, 6]] = media
    assert_array_equal(run(ops, "embed", ops.load_matrix("w", lambda: table), batch, 12.0), expected)


def test_experts_in_wint8(gpu_ops):
    ops, x, logits = gpu_ops(quantization="wint8"), rounded(normal(2, 9, 50)), normal(3, 9, 7)
    gate_up, down = normal(0, 7, 72, 50, dtype=bfloat16, scale=0.2), normal(1, 7, 50, 36, dtype=bfloat16, scale=0.2)
    weights = ops.load_experts("up", 7, gate_up.__getitem__), ops.load_experts("down", 7, down.__getitem__)
    y = run(ops, "experts", x, logits, Routing(2, normalize=True), *weights)
    assert_near(y, maths.experts(x, logits, 0, 2, True, gate_up, down), 2e-2)


def test_indices_that_would_leave_their_buffers_are_refused(ops):
    model = Model(ops, blocks=4)
    with pytest.raises(ValueError, match="No such block"):
        model.logits(batch_of(([1] * 17, [4, 0], 16, 17)))
    with pytest.raises(ValueError, match="No such row"):
        run(ops, "outputs", normal(0, 2, 8), batch_of(([1, 2], [0], 0, 2), outputs=[2]))
    with pytest.raises(ValueError, match="Rows of 8 numbers"):
        run(ops, "linear", normal(0, 2, 8), model.qkv)
