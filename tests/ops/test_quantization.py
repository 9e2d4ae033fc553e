"""Weights in 8 and 4 bits."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.models.loading import load_model
from cleave.resources.backend import make_ops
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from tests.ops.maths import batch_of, dirty_pool, normal, softmax


def as_stored(ops, weight, outputs):
    return ops.tensors.to_numpy(ops.embed(weight, batch_of((range(outputs), [0], 0, outputs))))


def matmul(ops, x, weight, bias=None):
    return ops.tensors.to_numpy(ops.linear(ops.tensors.from_numpy(x), weight, bias))


@pytest.mark.parametrize(("quantization", "steps"), [("wint8", 254), ("wint4", 15)])
def test_a_weight_is_within_half_a_step_of_its_own_group(cpu_ops, quantization, steps):
    groups = normal(0, 45, 3, 32) * np.array([1e-3, 1, 50])[:, None]
    groups[7] = 0
    matrix, ops = groups.reshape(45, 96).astype(bfloat16), cpu_ops(quantization=quantization)
    errors = (as_stored(ops, ops.load_matrix("w", lambda: matrix), 45) - matrix.astype(float)).reshape(groups.shape)
    step = 2 * np.abs(groups).max(-1, keepdims=True) / steps
    assert (np.abs(errors) <= 0.51 * step + (step * 0.07 if steps == 15 else 0)).all()
    assert errors.any()


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
@pytest.mark.parametrize(("rows", "width"), [(1, 75), (16, 75), (100, 2100)])
def test_an_input_is_within_half_a_step_of_its_own_group(cpu_ops, quantization, rows, width):
    ops, x = cpu_ops(quantization=quantization), normal(0, rows, width) * np.geomspace(1e-3, 1e3, width)
    weight = ops.load_matrix("w", lambda: np.eye(width)[::7])
    errors = matmul(ops, x, weight) / as_stored(ops, weight, weight.outputs).max() - x[:, ::7]
    pairs = np.abs(np.pad(x, ((0, 0), (0, -width % 32)))).reshape(rows, -1, 16, 2).sum(-1)
    step = np.repeat(pairs.max(-1) / 127, 32, axis=1)[:, :width:7]
    assert (np.abs(errors) <= 0.501 * step).all()


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
def test_whole_steps_are_multiplied_exactly_even_at_the_ends_of_their_range(cpu_ops, quantization):
    chance, ops = np.random.default_rng(0), cpu_ops(quantization=quantization)
    weight = ops.load_matrix("w", lambda: np.vstack([np.ones(64), -np.ones(64), chance.choice([-1, 1], (43, 64))]))
    x = np.vstack([np.tile(pair, 32) for pair in ((64, 63), (-64, -63), (127, 0), (0, -127))])
    x = np.vstack([x, np.tile([127, 0, *chance.integers(-63, 64, 30)], 2)]).astype(float)
    bias = normal(0, 45)
    expected = x @ as_stored(ops, weight, 45).T + bias
    assert_allclose(matmul(ops, x, weight, ops.tensors.from_numpy(bias)), expected, rtol=1e-6, atol=1e-3)
    halves = np.full((1, 64), 63.5)  # both round up, to the most that two neighbours can be
    assert_allclose(matmul(ops, halves, weight)[0, :2], [64 * 64, -64 * 64], rtol=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(cpu_ops, value):
    ops, x = cpu_ops(quantization="wint8"), np.zeros((3, 40))
    x[1, 37] = value
    y = matmul(ops, x, ops.load_matrix("w", lambda: normal(0, 5, 40)))
    assert not y[::2].any()
    assert not np.isfinite(y[1]).any()


def test_exact_matrices_stay_exact_and_vocabularies_keep_8_bits(cpu_ops):
    four, eight, matrix = cpu_ops(quantization="wint4"), cpu_ops(quantization="wint8"), normal(0, 40, 40)
    assert_array_equal(as_stored(four, four.load_matrix("router", lambda: matrix, exact=True), 40), matrix)
    assert_array_equal(*(as_stored(ops, ops.load_matrix("lm_head", lambda: matrix), 40) for ops in (four, eight)))


def test_the_reference_refuses_quantization():
    with pytest.raises(StartupError, match="--quantization wint8 needs --ops tuned"):
        make_ops(Settings(ops="reference", quantization="wint8"), "model", role="decode")


@pytest.mark.models
def test_perplexity_of_a_real_model(cpu_ops, smol):
    settings, length = Settings(model=str(smol)), 768
    checkpoint = open_checkpoint(settings, weights=True)
    tokens = load_tokenizer(checkpoint).encode(" ".join(topics["objects"].split() + topics["execmodel"].split()))

    def perplexity(quantization):
        ops = cpu_ops(quantization=quantization)
        model = load_model(checkpoint, ops, settings)
        cache = ops.tensors.kv_cache(dirty_pool(model.layout, length // 16), model.layout)
        hidden = model.forward(batch_of((tokens, range(length // 16), 0, length)), cache)
        probabilities = softmax(ops.tensors.to_numpy(model.logits(hidden)))[range(length), tokens[1 : length + 1]]
        return np.exp(-np.log(probabilities).mean())

    whole, eight, four = map(perplexity, (None, "wint8", "wint4"))
    print(f"Perplexity {whole:.3f}, wint8 {eight:.3f}, wint4 {four:.3f}")
    assert eight / whole < 1.01
    assert four / whole < 1.35
