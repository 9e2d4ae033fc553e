"""Each operation against the float64 oracle, on the reference and the CPU backend. `tests/gpu` runs it on the GPU."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.ops.base import Attention, Elementwise, KVLayout, Rotary, Routing
from tests.ops import maths
from tests.ops.maths import Model, assert_near, batch_of, blocks_of, dirty_cache, ints, normal, rounded, run


class Precision(NamedTuple):
    """What the oracle rounds as a backend does, and then how close each result must be."""

    operand: Callable  # of a matmul
    kv_dtype: type
    elementwise_rtol: float
    linear: Callable
    paged_attention: Callable
    saturated: Callable
    full_attention: Callable
    experts: Callable
    model: Callable


FLOAT32 = Precision(
    operand=lambda x: x,
    kv_dtype=np.float16,
    elementwise_rtol=1e-6,
    linear=partial(assert_allclose, atol=3e-5),
    paged_attention=partial(assert_allclose, atol=5e-4),  # a key on the edge between two halves may round either way
    saturated=assert_array_equal,
    full_attention=partial(assert_allclose, atol=2e-5),
    experts=partial(assert_allclose, atol=2e-5),
    model=partial(assert_allclose, atol=2e-3),
)
BFLOAT16 = Precision(
    operand=rounded,
    kv_dtype=float,
    elementwise_rtol=2e-6,
    linear=partial(assert_allclose, atol=5e-5),
    paged_attention=partial(assert_near, error=2e-3),
    saturated=partial(assert_allclose, rtol=1e-6),
    full_attention=partial(assert_near, error=3e-3),
    experts=partial(assert_near, error=6e-3),
    model=partial(assert_near, error=2e-2),
)
# Where a sequence's chunks end, and the largest M-RoPE position.
SHORT, LONG = ([0, 1, 18, 250, 290, 299, 300], 50_000), ([0, 1, 18, 590, 599, 600], 150_000)


@pytest.fixture
def precision(ops):
    return BFLOAT16 if ops.device else FLOAT32


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (64, 96), (100, 588), (290, 1024), (290, 4200)])
def test_linear_sums_its_operands_in_float32(ops, precision, dtype, outputs, inputs):
    matrix, bias = normal(0, outputs, inputs, dtype=dtype, scale=inputs**-0.5), normal(1, outputs)
    weight = ops.load_matrix("w", lambda: matrix)
    for rows in (0, 1, 5, 13, 40, 200, 700):
        x = normal(2, rows, inputs)
        expected = precision.operand(x).astype(float) @ precision.operand(matrix).astype(float).T
        precision.linear(run(ops, "linear", x, weight), expected)
        precision.linear(run(ops, "linear", x, weight, bias), expected + bias)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_embed_scales_tokens_and_places_media(ops, precision, dtype):
    table, media, tokens = normal(0, 70, 45, dtype=dtype), normal(1, 3, 45), [69, 0, 5, 5, 32, 16, 31]
    batch = batch_of((tokens, [0], 0, 7), media_rows=ints([2, 3, 6]), media=media)
    expected = precision.operand(table)[tokens].astype(np.float32) * 12
    expected[[2, 3, 6]] = media
    assert_array_equal(run(ops, "embed", ops.load_matrix("w", lambda: table), batch, 12.0), expected)


@pytest.mark.parametrize("rows", [[], [0], [1, 2, 3, 4, 5, 8]])
def test_outputs_picks_rows(ops, rows):
    x = normal(0, 9, 21)
    assert_array_equal(run(ops, "outputs", x, batch_of((range(9), [0], 0, 9), outputs=rows)), x[rows])


@pytest.mark.parametrize("width", [3, 16, 77, 1024, 4096])
def test_sums_and_norms(ops, width):
    x, y, weight, bias = normal(0, 9, width) + 3, normal(1, 9, width), normal(2, width), normal(3, width)
    assert_allclose(run(ops, "add", x, y, 0.22), x + 0.22 * y, atol=1e-6)
    assert_allclose(run(ops, "rms_norm", x, weight, 0.1), maths.rms_norm(x, weight, 0.1), atol=1e-5)
    expected = maths.rms_norm(x - x.astype(float).mean(-1, keepdims=True), weight, 1e-3) + bias
    assert_allclose(run(ops, "norm", x, weight, bias, 1e-3), expected, atol=2e-5)
    total = ops.add(*map(ops.tensors.from_numpy, (x, y)), 0.22)  # which a norm may take over
    assert_allclose(run(ops, "rms_norm", total, weight, 0.1), maths.rms_norm(x + 0.22 * y, weight, 0.1), atol=1e-5)
    assert_allclose(ops.tensors.to_numpy(total), x + 0.22 * y, atol=1e-6)


@pytest.mark.parametrize("function", get_args(Elementwise))
def test_elementwise_from_tiny_to_huge(ops, precision, function):
    x = np.concatenate([np.linspace(-12, 12, 992), [0, 1e-20, -70, 70, -200, 200, -1e4, 1e4]]).reshape(8, 125)
    oracle, y = maths.ELEMENTWISE[function], normal(0, 8, 125)
    close = partial(assert_allclose, rtol=precision.elementwise_rtol)
    close(run(ops, "elementwise", function, x, scalar=0.3), oracle(x, 1, 0.3), atol=2e-6)
    close(run(ops, "elementwise", function, x, y, 0.3), oracle(x, y, 0.3), atol=5e-6)
    close(run(ops, "gate", np.hstack([x, y]), function), oracle(x, y, 1), atol=5e-6)
    assert run(ops, "elementwise", function, x[:0], y[:0]).shape == (0, 125)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "kind", "sequence"),
    [
        (9, 3, 64, 16, "halves", SHORT),
        (2, 2, 16, 32, "interleaved", SHORT),
        (4, 1, 72, 128, "normed", SHORT),
        (7, 1, 80, 16, "axes", SHORT),
        (2, 1, 256, 64, "no rope", SHORT),
        (50, 1, 8, 16, "halves", SHORT),
        (6, 2, 128, 16, "halves", LONG),
        (2, 2, 16, 32, "interleaved", LONG),
        (2, 1, 72, 128, "normed", LONG),
        (3, 1, 80, 16, "axes", LONG),
        (1, 1, 256, 64, "no rope", LONG),
    ],
)
def test_paged_attention_over_chunks_and_dirty_blocks(
    ops, precision, heads, kv_heads, size, block_size, kind, sequence
):
    (edges, furthest), pairs = sequence, size // 2
    length, count = edges[-1], edges[-1] * 2 // 25
    qkv, norms = normal(0, length, (heads + 2 * kv_heads) * size), 1 + normal(1, 2, size, scale=0.2)
    frequencies = (1e4 ** -np.linspace(0, 1, pairs)).astype(np.float32)
    axes = ints(np.arange(pairs) % 3) if kind == "axes" else None
    places = ints(np.random.default_rng(2).integers(0, furthest, (3, length)))
    rotary = None if kind == "no rope" else Rotary(frequencies, 1.1, kind == "interleaved", axes)
    weights = map(ops.tensors.from_numpy, norms) if kind == "normed" else ()
    attention = Attention(heads, kv_heads, size, size**-0.5, rotary, *weights)

    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if kind == "normed":
        queries, keys = maths.rms_norm(queries, norms[0], 1e-6), maths.rms_norm(keys, norms[1], 1e-6)
    if rotary:
        angles = (places[axes].T if kind == "axes" else np.arange(length)[:, None]).astype(np.float32) * frequencies
        queries, keys = (maths.rotate(x, angles, 1.1, rotary.interleaved) for x in (queries, keys))
    expected = maths.attend(queries, *(x.astype(precision.kv_dtype) for x in (keys, values)), size**-0.5, causal=True)

    cache = dirty_cache(ops, KVLayout.uniform(2, kv_heads, size, block_size), count)
    blocks = np.random.default_rng(3).permutation(count)[: -(-length // block_size)]
    for start, end in pairwise(edges):
        more = {"rotary_positions": places[:, start:end]} if kind == "axes" else {}
        batch = batch_of((range(length), blocks, start, end), **more)
        y = run(ops, "paged_attention", qkv[start:end], attention, cache, 1, batch)
        precision.paged_attention(y, expected[start:end])
    assert (np.delete(blocks_of(ops, cache), blocks, axis=0) == 0xFF).all()


def test_keys_and_values_saturate(ops, precision):
    cache, qkv = dirty_cache(ops, KVLayout.uniform(1, 1, 16, 16), 1), np.zeros((2, 48))
    qkv[:, 16:] = [1e6, -1e6] * 16
    y = run(ops, "paged_attention", qkv, Attention(1, 1, 16, 1.0), cache, 0, batch_of(([0, 0], [0], 0, 2)))
    precision.saturated(y, [[65504, -65504] * 8] * 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rope"),
    [(3, 3, 32, False), (2, 2, 32, False), (2, 2, 80, True), (4, 2, 72, True), (2, 1, 72, True)],
)
@pytest.mark.parametrize("starts", [[0, 4, 4, 5, 305, 322], [0, 270]])
def test_full_attention_stays_within_segments(ops, precision, heads, kv_heads, size, rope, starts):
    qkv, angles = normal(0, starts[-1], (heads + 2 * kv_heads) * size), normal(1, starts[-1], size // 2, scale=9)
    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if rope:
        queries, keys = maths.rotate(queries, angles), maths.rotate(keys, angles)
    spans = [slice(start, end) for start, end in pairwise(starts) if end > start]
    expected = np.vstack([maths.attend(queries[span], keys[span], values[span], 0.2, causal=False) for span in spans])
    attention = Attention(heads, kv_heads, size, 0.2)
    y = run(ops, "full_attention", qkv, attention, ints(starts), angles=angles if rope else None)
    precision.full_attention(y, expected)


@pytest.mark.parametrize("kv_heads", [2, 1])
def test_full_attention_adds_a_relative_position_bias_in_any_batch(ops, precision, kv_heads):
    qkv, bias = normal(0, 290, (2 + 2 * kv_heads) * 32), normal(1, 2, 2 * 269 + 1)
    attention = Attention(2, kv_heads, 32, 0.2, bias=ops.tensors.from_numpy(bias.ravel()), reach=269)
    y = run(ops, "full_attention", qkv, attention, ints([0, 1, 271, 290])).copy()
    for span in (slice(0, 1), slice(1, 271), slice(271, 290)):
        expected = maths.attend(*maths.split_heads(qkv[span], 2, kv_heads), 0.2, causal=False, bias=bias)
        precision.full_attention(y[span], expected)
    assert_array_equal(run(ops, "full_attention", qkv[1:271], attention, ints([0, 270])), y[1:271])
    with pytest.raises((ValueError, IndexError), match=r"reaches only 269|OutOfRange"):
        run(ops, "full_attention", qkv, attention, ints([0, 271, 290]))


@pytest.mark.parametrize(
    ("rows", "top_k", "normalize", "special"),
    [(1, 3, True, False), (250, 4, False, False), (600, 4, False, False), (23, 2, True, True)],
)
def test_experts(ops, precision, rows, top_k, normalize, special):
    """`special` has a bias that only chooses, and tokens that these experts do not serve."""
    count, width, inner = 7, 50, 36
    gate_up = normal(0, count, 2 * inner, width, dtype=bfloat16, scale=0.2)
    down, x = precision.operand(normal(1, count, width, inner, scale=0.2)), precision.operand(normal(2, rows, width))
    logits, bias = normal(3, rows, count), normal(4, count, scale=0.3 * special)
    tokens, serves = np.arange(rows) % 3, np.array([1, not special, 1])
    expected = maths.experts(x, logits, bias, top_k, normalize, gate_up, down) * serves[tokens, None]
    routing = Routing(top_k, normalize, *(map(ops.tensors.from_numpy, (bias, serves)) if special else ()))
    weights = ops.load_experts("up", count, gate_up.__getitem__), ops.load_experts("down", count, down.__getitem__)
    precision.experts(run(ops, "experts", x, logits, routing, *weights, batch_of((tokens, [0], 0, rows))), expected)


@pytest.mark.parametrize("ops", ["kernels"], indirect=True)
def test_a_captured_model_agrees_with_the_reference(ops, precision):
    reference = pytest.importorskip("cleave.ops.reference.ops", reason="The reference runs on Paddle.")
    tokens = np.arange(60) * 7 % Model.VOCABULARY
    steps = [
        batch_of((tokens, [3, 1, 4, 0], 0, 30), outputs=[]),
        batch_of((tokens, [3, 1, 4, 0], 30, 59), (tokens[::-1], [9], 0, 5), outputs=[0, 28, 33]),
        batch_of((tokens[::-1], [9], 5, 6), (tokens, [3, 1, 4, 0], 59, 60)),
    ]
    model, plain = Model(ops), Model(reference.ReferenceOps())
    for batch in steps:
        precision.model(model.logits(batch), plain.logits(batch))
