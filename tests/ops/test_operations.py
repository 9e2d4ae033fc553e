"""Both implementations of each operation, against its definition in float64."""

from itertools import pairwise

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.ops.base import Attention, KVLayout, Rotary, Routing
from cleave.ops.reference.ops import ReferenceOps
from tests.ops import maths
from tests.ops.maths import Model, batch_of, dirty_pool, ints, normal


def run(ops, name, *arguments):
    """Arrays of floats become tensors, and the result an array."""
    given = [ops.tensors.from_numpy(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in arguments]
    return ops.tensors.to_numpy(getattr(ops, name)(*given))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (64, 96), (100, 588), (290, 4200)])
def test_linear_keeps_every_bit_of_the_weights(ops, dtype, outputs, inputs):
    matrix, bias = normal(0, outputs, inputs, dtype=dtype, scale=inputs**-0.5), normal(1, outputs)
    weight = ops.load_matrix("w", lambda: matrix)
    for rows in (0, 1, 5, 13, 200):
        x = normal(2, rows, inputs)
        expected = x.astype(float) @ matrix.astype(float).T
        assert_allclose(run(ops, "linear", x, weight), expected, atol=3e-5)
        assert_allclose(run(ops, "linear", x, weight, bias), expected + bias, atol=3e-5)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_embed_scales_tokens_and_places_media(ops, dtype):
    table, media, tokens = normal(0, 70, 45, dtype=dtype), normal(1, 3, 45), [69, 0, 5, 5, 32, 16, 31]
    batch = batch_of((tokens, [0], 0, 7), media_rows=ints([2, 3, 6]), media=media)
    expected = table[tokens].astype(np.float32) * 12
    expected[[2, 3, 6]] = media
    assert_array_equal(run(ops, "embed", ops.load_matrix("w", lambda: table), batch, 12.0), expected)


@pytest.mark.parametrize("rows", [[], [0], [1, 2, 3, 4, 5, 8]])
def test_outputs_picks_rows(ops, rows):
    x = normal(0, 9, 21)
    assert_array_equal(run(ops, "outputs", x, batch_of((range(9), [0], 0, 9), outputs=rows)), x[rows])


@pytest.mark.parametrize("width", [3, 16, 77, 1024])
def test_sums_and_norms(ops, width):
    x, y, weight, bias = normal(0, 9, width) + 3, normal(1, 9, width), normal(2, width), normal(3, width)
    assert_allclose(run(ops, "add", x, y, 0.22), x + 0.22 * y, atol=1e-6)
    assert_allclose(run(ops, "rms_norm", x, weight, 0.1), maths.rms_norm(x, weight, 0.1), atol=1e-5)
    expected = maths.rms_norm(x - x.astype(float).mean(-1, keepdims=True), weight, 1e-3) + bias
    assert_allclose(run(ops, "layer_norm", x, weight, bias, 1e-3), expected, atol=2e-5)


@pytest.mark.parametrize("name", maths.ACTIVATIONS)
def test_activations_from_tiny_to_huge(ops, name):
    x = np.concatenate([np.linspace(-12, 12, 992), [0, 1e-20, -70, 70, -200, 200, -1e4, 1e4]]).reshape(8, 125)
    expected, other = maths.ACTIVATIONS[name](x), normal(0, 8, 125)
    assert_allclose(run(ops, "activate", x, name), expected, rtol=1e-6, atol=2e-6)
    assert_allclose(run(ops, "gate", np.hstack([x, other]), name), expected * other, rtol=1e-6, atol=5e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "kind"),
    [
        (9, 3, 64, 16, "halves"),
        (2, 2, 16, 32, "interleaved"),
        (4, 1, 72, 128, "normed"),
        (7, 1, 80, 16, "axes"),
        (2, 1, 256, 64, "unturned"),
        (50, 1, 8, 16, "halves"),
    ],
)
def test_paged_attention_over_chunks_and_dirty_blocks(ops, heads, kv_heads, size, block_size, kind):
    length, pairs = 300, size // 2
    qkv, norms = normal(0, length, (heads + 2 * kv_heads) * size), 1 + normal(1, 2, size, scale=0.2)
    frequencies = (1e4 ** -np.linspace(0, 1, pairs)).astype(np.float32)
    axes = ints(np.arange(pairs) % 3) if kind == "axes" else None
    places = ints(np.random.default_rng(2).integers(0, 50_000, (3, length)))
    rotary = None if kind == "unturned" else Rotary(frequencies, 1.1, kind == "interleaved", axes)
    weights = map(ops.tensors.from_numpy, norms) if kind == "normed" else ()
    attention = Attention(heads, kv_heads, size, size**-0.5, rotary, *weights)

    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if kind == "normed":
        queries, keys = maths.rms_norm(queries, norms[0], 1e-6), maths.rms_norm(keys, norms[1], 1e-6)
    if rotary:
        angles = (places[axes].T if kind == "axes" else np.arange(length)[:, None]).astype(np.float32) * frequencies
        queries, keys = (maths.rotate(x, angles, 1.1, rotary.interleaved) for x in (queries, keys))
    expected = maths.attend(queries, keys.astype(np.float16), values.astype(np.float16), size**-0.5, causal=True)

    layout = KVLayout(2, kv_heads, size, block_size)
    pool = dirty_pool(layout, 24)
    cache, blocks = (
        ops.tensors.kv_cache(pool, layout),
        np.random.default_rng(3).permutation(24)[: -(-length // block_size)],
    )
    for start, end in pairwise([0, 1, 18, 250, 290, 299, 300]):
        more = {"rotary_positions": places[:, start:end]} if kind == "axes" else {}
        batch = batch_of((range(length), blocks, start, end), **more)
        # A key that lies on the edge between two halves may round either way.
        assert_allclose(
            run(ops, "paged_attention", qkv[start:end], attention, cache, 1, batch), expected[start:end], atol=5e-4
        )
    assert (np.delete(pool, blocks, axis=0) == 0xFF).all()


def test_keys_and_values_saturate(ops):
    layout = KVLayout(1, 1, 16, 16)
    cache, qkv = ops.tensors.kv_cache(dirty_pool(layout, 1), layout), np.zeros((2, 48))
    qkv[:, 16:] = [1e6, -1e6] * 16
    y = run(ops, "paged_attention", qkv, Attention(1, 1, 16, 1.0), cache, 0, batch_of(([0, 0], [0], 0, 2)))
    assert_array_equal(y, [[65504, -65504] * 8] * 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turned"), [(3, 3, 32, False), (2, 2, 80, True), (4, 2, 72, True)]
)
@pytest.mark.parametrize("starts", [[0, 4, 4, 5, 305, 322], [0, 270]])
def test_full_attention_stays_within_segments(ops, heads, kv_heads, size, turned, starts):
    qkv, angles = normal(0, starts[-1], (heads + 2 * kv_heads) * size), normal(1, starts[-1], size // 2, scale=9)
    queries, keys, values = maths.split_heads(qkv, heads, kv_heads)
    if turned:
        queries, keys = maths.rotate(queries, angles), maths.rotate(keys, angles)
    spans = [slice(start, end) for start, end in pairwise(starts) if end > start]
    expected = np.vstack([maths.attend(queries[span], keys[span], values[span], 0.2, causal=False) for span in spans])
    attention, x = Attention(heads, kv_heads, size, 0.2), ops.tensors.from_numpy(qkv)
    y = ops.full_attention(x, attention, ints(starts), angles if turned else None)
    assert_allclose(ops.tensors.to_numpy(y), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("rows", "top_k", "normalize", "special"), [(1, 3, True, False), (250, 4, False, False), (23, 2, True, True)]
)
def test_experts(ops, rows, top_k, normalize, special):
    """`special` has a bias that only chooses, and tokens that these experts do not serve."""
    count, width, inner = 7, 50, 36
    gate_up, down = (
        normal(0, count, 2 * inner, width, dtype=bfloat16, scale=0.2),
        normal(1, count, width, inner, scale=0.2),
    )
    x, logits, bias = normal(2, rows, width), normal(3, rows, count), normal(4, count, scale=0.3 * special)
    tokens, serves = np.arange(rows) % 3, np.array([1, 0, 1])
    expected = np.zeros((rows, width))
    for row, probabilities in enumerate(maths.softmax(logits.astype(float))):
        chosen = np.argsort(-(probabilities + bias))[:top_k]
        for expert in chosen if serves[tokens[row]] or not special else ():
            gate, up = np.split(gate_up[expert].astype(float) @ x[row], 2)
            share = probabilities[expert] / (probabilities[chosen].sum() if normalize else 1)
            expected[row] += share * down[expert] @ (maths.ACTIVATIONS["silu"](gate) * up)
    routing = Routing(top_k, normalize, *(map(ops.tensors.from_numpy, (bias, serves)) if special else ()))
    weights = ops.load_experts("up", count, gate_up.__getitem__), ops.load_experts("down", count, down.__getitem__)
    assert_allclose(
        run(ops, "experts", x, logits, routing, *weights, batch_of((tokens, [0], 0, rows))), expected, atol=2e-5
    )


def test_a_captured_model_agrees_with_the_reference(tuned):
    tokens = np.arange(60) * 7 % Model.VOCABULARY
    steps = [
        batch_of((tokens, [3, 1, 4, 0], 0, 30), outputs=[]),
        batch_of((tokens, [3, 1, 4, 0], 30, 59), (tokens[::-1], [9], 0, 5), outputs=[0, 28, 33]),
        batch_of((tokens[::-1], [9], 5, 6), (tokens, [3, 1, 4, 0], 59, 60)),
    ]
    model, reference = Model(tuned()), Model(ReferenceOps())
    for batch in steps:
        assert_allclose(model.logits(batch), reference.logits(batch), atol=2e-3)
