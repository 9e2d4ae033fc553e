"""Each kernel against its definition in float64, and all of them together against the reference `Ops`."""

from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.ops.base import Attention, KVLayout, Rotary, Routing
from tests.gpu.numbers import GpuModel, assert_near, blocks_of, dirty_cache, rounded
from tests.ops import maths
from tests.ops.maths import Model, batch_of, ints, normal


@pytest.fixture
def ops(gpu_ops):
    return gpu_ops()


def run(ops, name, *arguments):
    """Arrays of floats become tensors, and the result an array."""
    given = [ops.tensors.from_numpy(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in arguments]
    return ops.tensors.to_numpy(getattr(ops, name)(*given))


@pytest.mark.parametrize(
    ("outputs", "inputs", "dtype"),
    [(1, 1, bfloat16), (33, 31, np.float16), (100, 588, np.float32), (290, 1024, bfloat16)],
)
def test_linear_sums_in_float32(ops, outputs, inputs, dtype):
    matrix, bias = normal(0, outputs, inputs, dtype=dtype, scale=inputs**-0.5), normal(1, outputs)
    weight = ops.load_matrix("w", lambda: matrix)
    for rows in (0, 1, 40, 200, 700):
        x = normal(2, rows, inputs)
        expected = rounded(x).astype(float) @ rounded(matrix).astype(float).T
        assert_allclose(run(ops, "linear", x, weight, bias), expected + bias, atol=5e-5)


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
def test_a_gate_and_a_residual_fuse_into_their_products(ops, name):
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


@pytest.mark.parametrize("rows", [[], [1, 2, 3, 4, 5, 8]])
def test_outputs_picks_rows(ops, rows):
    x = normal(0, 9, 21)
    assert_array_equal(run(ops, "outputs", x, batch_of((range(9), [0], 0, 9), outputs=rows)), x[rows])


@pytest.mark.parametrize("width", [3, 77, 4096])
def test_sums_and_norms(ops, width):
    x, y, weight, bias = normal(0, 9, width) + 3, normal(1, 9, width), normal(2, width), normal(3, width)
    assert_allclose(run(ops, "add", x, y, 0.22), x + 0.22 * y, atol=1e-6)
    assert_allclose(run(ops, "rms_norm", x, weight, 0.1), maths.rms_norm(x, weight, 0.1), atol=1e-5)
    expected = maths.rms_norm(x - x.astype(float).mean(-1, keepdims=True), weight, 1e-3) + bias
    assert_allclose(run(ops, "layer_norm", x, weight, bias, 1e-3), expected, atol=2e-5)
    total = ops.add(*map(ops.tensors.from_numpy, (x, y)), 0.22)
    assert_allclose(run(ops, "rms_norm", total, weight, 0.1), maths.rms_norm(x + 0.22 * y, weight, 0.1), atol=1e-5)
    assert_allclose(ops.tensors.to_numpy(total), x + 0.22 * y, atol=1e-6)


@pytest.mark.parametrize("name", maths.ACTIVATIONS)
def test_activations_from_tiny_to_huge(ops, name):
    x = np.concatenate([np.linspace(-12, 12, 992), [0, 1e-20, -70, 70, -200, 200, -1e4, 1e4]]).reshape(8, 125)
    expected, other = maths.ACTIVATIONS[name](x), normal(0, 8, 125)
    assert_allclose(run(ops, "activate", x, name), expected, rtol=2e-6, atol=2e-6)
    assert_allclose(run(ops, "gate", np.hstack([x, other]), name), expected * other, rtol=2e-6, atol=5e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "kind"),
    [
        (6, 2, 128, 16, "halves"),
        (2, 2, 16, 32, "interleaved"),
        (2, 1, 72, 128, "normed"),
        (3, 1, 80, 16, "axes"),
        (1, 1, 256, 64, "unturned"),
    ],
)
def test_paged_attention_over_chunks_and_dirty_blocks(ops, heads, kv_heads, size, block_size, kind):
    length, pairs = 600, size // 2
    qkv, norms = normal(0, length, (heads + 2 * kv_heads) * size), 1 + normal(1, 2, size, scale=0.2)
    frequencies = (1e4 ** -np.linspace(0, 1, pairs)).astype(np.float32)
    axes = ints(np.arange(pairs) % 3) if kind == "axes" else None
    places = ints(np.random.default_rng(2).integers(0, 150_000, (3, length)))
    rotary = None if kind == "unturned" else Rotary(frequencies, 1.1, kind == "interleaved", axes)
    weights = map(ops.tensors.from_numpy, norms) if kind == "normed" else ()
    attention = Attention(heads, kv_heads, size, size**-0.5, rotary, *weights)

    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if kind == "normed":
        queries, keys = maths.rms_norm(queries, norms[0], 1e-6), maths.rms_norm(keys, norms[1], 1e-6)
    if rotary:
        angles = (places[axes].T if kind == "axes" else np.arange(length)[:, None]).astype(np.float32) * frequencies
        queries, keys = (maths.rotate(x, angles, 1.1, rotary.interleaved) for x in (queries, keys))
    expected = maths.attend(queries, keys, values, size**-0.5, causal=True)

    cache = dirty_cache(ops, KVLayout(2, kv_heads, size, block_size), 48)
    blocks = np.random.default_rng(3).permutation(48)[: -(-length // block_size)]
    for start, end in pairwise([0, 1, 18, 590, 599, 600]):
        more = {"rotary_positions": places[:, start:end]} if kind == "axes" else {}
        batch = batch_of((range(length), blocks, start, end), **more)
        assert_near(run(ops, "paged_attention", qkv[start:end], attention, cache, 1, batch), expected[start:end], 2e-3)
    assert (np.delete(blocks_of(ops, cache), blocks, axis=0) == 0xFF).all()


def test_keys_and_values_saturate(ops):
    cache, qkv = dirty_cache(ops, KVLayout(1, 1, 16, 16), 1), np.zeros((2, 48))
    qkv[:, 16:] = [1e6, -1e6] * 16
    y = run(ops, "paged_attention", qkv, Attention(1, 1, 16, 1.0), cache, 0, batch_of(([0, 0], [0], 0, 2)))
    assert_allclose(y, [[65504, -65504] * 8] * 2, rtol=1e-6)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "turned"), [(2, 2, 32, False), (2, 1, 72, True)])
def test_full_attention_stays_within_segments(ops, heads, kv_heads, size, turned):
    starts = [0, 4, 4, 5, 305, 322]
    qkv, angles = normal(0, starts[-1], (heads + 2 * kv_heads) * size), normal(1, starts[-1], size // 2, scale=9)
    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if turned:
        queries, keys = maths.rotate(queries, angles), maths.rotate(keys, angles)
    spans = [slice(start, end) for start, end in pairwise(starts) if end > start]
    expected = np.vstack([maths.attend(queries[span], keys[span], values[span], 0.2, causal=False) for span in spans])
    attention, x = Attention(heads, kv_heads, size, 0.2), ops.tensors.from_numpy(qkv)
    y = ops.full_attention(x, attention, ints(starts), angles if turned else None)
    assert_near(ops.tensors.to_numpy(y), expected, 3e-3)


@pytest.mark.parametrize(
    ("rows", "top_k", "normalize", "special", "quantization"),
    [(1, 3, True, False, None), (600, 4, False, False, None), (23, 2, True, True, None), (9, 2, True, False, "wint8")],
)
def test_experts(gpu_ops, rows, top_k, normalize, special, quantization):
    """`special` has a bias that only chooses, and tokens that these experts do not serve."""
    ops, count, width, inner = gpu_ops(quantization=quantization), 7, 50, 36
    gate_up = normal(0, count, 2 * inner, width, dtype=bfloat16, scale=0.2)
    down = normal(1, count, width, inner, dtype=bfloat16, scale=0.2)
    x, logits, bias = rounded(normal(2, rows, width)), normal(3, rows, count), normal(4, count, scale=0.3 * special)
    tokens, serves = np.arange(rows) % 3, np.array([1, 0, 1])
    expected = np.zeros((rows, width))
    for row, probabilities in enumerate(maths.softmax(logits.astype(float))):
        chosen = np.argsort(-(probabilities + bias))[:top_k]
        for expert in chosen if serves[tokens[row]] or not special else ():
            gate, up = np.split(gate_up[expert].astype(float) @ x[row], 2)
            share = probabilities[expert] / (probabilities[chosen].sum() if normalize else 1)
            expected[row] += share * down[expert].astype(float) @ (maths.ACTIVATIONS["silu"](gate) * up)
    routing = Routing(top_k, normalize, *(map(ops.tensors.from_numpy, (bias, serves)) if special else ()))
    weights = ops.load_experts("up", count, gate_up.__getitem__), ops.load_experts("down", count, down.__getitem__)
    y = run(ops, "experts", x, logits, routing, *weights, batch_of((tokens, [0], 0, rows)))
    assert_near(y, expected, 2e-2 if quantization else 6e-3)


def test_a_captured_model_agrees_with_the_reference(ops):
    reference = pytest.importorskip("cleave.ops.reference.ops", reason="The reference runs on Paddle.")
    tokens = np.arange(60) * 7 % Model.VOCABULARY
    steps = [
        batch_of((tokens, [3, 1, 4, 0], 0, 30), outputs=[]),
        batch_of((tokens, [3, 1, 4, 0], 30, 59), (tokens[::-1], [9], 0, 5), outputs=[0, 28, 33]),
        batch_of((tokens[::-1], [9], 5, 6), (tokens, [3, 1, 4, 0], 59, 60)),
    ]
    model, plain = GpuModel(ops), Model(reference.ReferenceOps())
    for batch in steps:
        assert_near(model.logits(batch), plain.logits(batch), 2e-2)


def test_indices_that_would_leave_their_buffers_are_refused(ops):
    model = GpuModel(ops, blocks=4)
    with pytest.raises(ValueError, match="No such block"):
        model.logits(batch_of(([1] * 17, [4, 0], 16, 17)))
    with pytest.raises(ValueError, match="No such row"):
        run(ops, "outputs", normal(0, 2, 8), batch_of(([1, 2], [0], 0, 2), outputs=[2]))
    with pytest.raises(ValueError, match="Rows of 8 numbers"):
        run(ops, "linear", normal(0, 2, 8), model.qkv)
