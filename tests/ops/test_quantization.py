"""Weights in 8 and 4 bits."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.models.loading import load_model
from cleave.ops.choose import make_ops
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from tests.ops.maths import batch_of, dirty_pool, normal, softmax


def as_stored(ops, weight, outputs):
    return ops.tensors.to_numpy(ops.embed(weight, batch_of((range(outputs), [0], 0, outputs))))


@pytest.mark.parametrize(("quantization", "steps"), [("wint8", 254), ("wint4", 15)])
def test_a_weight_is_within_half_a_step_of_its_own_group(tuned, quantization, steps):
    groups = normal(0, 45, 3, 32) * np.array([1e-3, 1, 50])[:, None]
    groups[7] = 0
    matrix, ops = groups.reshape(45, 96).astype(bfloat16), tuned(quantization=quantization)
    errors = (as_stored(ops, ops.load_matrix("w", lambda: matrix), 45) - matrix.astype(float)).reshape(groups.shape)
    step = 2 * np.abs(groups).max(-1, keepdims=True) / steps
    assert (np.abs(errors) <= 0.51 * step + (step * 0.07 if steps == 15 else 0)).all()
    assert errors.any()


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
@pytest.mark.parametrize("rows", [1, 16, 100])
def test_activations_are_not_quantized(tuned, quantization, rows):
    ops, x = tuned(quantization=quantization), normal(0, rows, 75)
    weight = ops.load_matrix("w", lambda: normal(1, 45, 75))
    y = ops.tensors.to_numpy(ops.linear(ops.tensors.from_numpy(x), weight))
    assert_allclose(y, x.astype(float) @ as_stored(ops, weight, 45).T, atol=2e-5)


def test_exact_matrices_stay_exact_and_vocabularies_keep_8_bits(tuned):
    four, eight, matrix = tuned(quantization="wint4"), tuned(quantization="wint8"), normal(0, 40, 40)
    assert_array_equal(as_stored(four, four.load_matrix("router", lambda: matrix, exact=True), 40), matrix)
    assert_array_equal(*(as_stored(ops, ops.load_matrix("lm_head", lambda: matrix), 40) for ops in (four, eight)))


def test_each_quantization_is_a_variant_of_its_own(tuned):
    assert len({tuned(quantization=name).variant for name in (None, "wint8", "wint4")}) == 3


def test_the_reference_refuses_quantization():
    with pytest.raises(StartupError, match="--quantization wint8 needs --ops tuned"):
        make_ops(Settings(ops="reference", quantization="wint8"), "model", role="decode")


@pytest.mark.models
def test_perplexity_of_a_real_model(tuned, smol):
    settings, length = Settings(model=str(smol)), 768
    checkpoint = open_checkpoint(settings, weights=True)
    tokens = load_tokenizer(checkpoint).encode(" ".join(topics["objects"].split() + topics["execmodel"].split()))

    def perplexity(quantization):
        ops = tuned(quantization=quantization)
        model = load_model(checkpoint, ops, settings)
        cache = ops.tensors.kv_cache(dirty_pool(model.layout, length // 16), model.layout)
        hidden = model.forward(batch_of((tokens, range(length // 16), 0, length)), cache)
        probabilities = softmax(ops.tensors.to_numpy(model.logits(hidden)))[range(length), tokens[1 : length + 1]]
        return np.exp(-np.log(probabilities).mean())

    whole, eight, four = map(perplexity, (None, "wint8", "wint4"))
    print(f"Perplexity {whole:.3f}, wint8 {eight:.3f}, wint4 {four:.3f}")
    assert eight / whole < 1.01
    assert four / whole < 1.35
