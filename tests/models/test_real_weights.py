"""Published weights against transformers and sentence-transformers in float32."""

import numpy as np
import pytest

from cleave.v1.inference_pb2 import Pooling
from tests.models.agreement import assert_agrees, reference
from tests.models.running import BOTH_OPS, Runner


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        pytest.param("smollm2", "reference", marks=pytest.mark.models),
        ("smollm2", "tuned"),
        pytest.param("granite", "reference", marks=pytest.mark.models),
        pytest.param("granite", "tuned", marks=pytest.mark.models),
        pytest.param("smollm3", "tuned", marks=pytest.mark.models),
    ],
)
def test_greedy_tokens_and_logprobs_agree_with_transformers(name, ops):
    expected = reference(name)
    runner = Runner(expected["model"], ops)
    for case in expected["cases"]:
        assert_agrees(runner, case["prompt"], case)


@pytest.mark.parametrize("ops", BOTH_OPS)
def test_minilm_embeds_as_sentence_transformers_does(ops):
    expected = reference("minilm")
    runner = Runner(expected["model"], ops)
    assert runner.checkpoint.pooling == Pooling(method=Pooling.MEAN, normalize=True)
    assert runner.checkpoint.max_model_len == 256
    states = runner.encode([case["prompt"] for case in expected["cases"]])
    for rows, case in zip(states, expected["cases"], strict=True):
        mean = rows.mean(axis=0)
        assert mean @ case["embedding"] / np.linalg.norm(mean) > 0.999
