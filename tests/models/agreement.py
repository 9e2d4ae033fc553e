"""What it means for a model to agree with the values that transformers gave."""

import json
from pathlib import Path

import numpy as np

TOLERANCE = 0.05


def reference(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text(encoding="utf-8"))


def assert_agrees(runner, prompt, case):
    """Fed the reference's reply, the model would have chosen each token itself, up to a near-tie."""
    tokens, (other_ids, other_logprobs) = np.array(case["tokens"]), case["others"]
    logprobs = runner.logprobs(prompt, tokens)
    np.testing.assert_allclose(logprobs[np.arange(len(tokens)), tokens], case["logprobs"], atol=TOLERANCE, rtol=0)
    np.testing.assert_allclose(logprobs[0, other_ids], other_logprobs, atol=TOLERANCE, rtol=0)
    clear = np.array(case["margins"]) > TOLERANCE
    assert logprobs.argmax(axis=1)[clear].tolist() == tokens[clear].tolist()
