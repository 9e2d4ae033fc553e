"""Every kind of model through the GPU kernels, against the values that transformers gave in float32."""

import numpy as np
import pytest

from cleave import LLM, SamplingParams
from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint
from tests.models.agreement import reference
from tests.models.running import Runner
from tests.ops.maths import assert_near, batch_of, dirty_cache

EXPECTED = reference("families")
FLAGS = {"device": "gpu", "max_num_batched_tokens": 64}


def logprob_errors(runner, prompt, case):
    """Of the reference's reply, fed in one step with its prompt."""
    tokens, model = [*prompt, *case["tokens"]], runner.model
    blocks, outputs = range(len(tokens) // 16 + 1), range(len(prompt) - 1, len(tokens) - 1)
    batch = batch_of((tokens, blocks, 0, len(tokens) - 1), outputs=outputs)
    hidden = model.forward(batch, dirty_cache(runner.ops, model.layout, len(blocks)))
    logits = runner.ops.tensors.to_numpy(model.logits(hidden)).astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.abs(logprobs[np.arange(len(outputs)), case["tokens"]] - case["logprobs"])


@pytest.mark.parametrize("family", ["llama3", "smollm3", "qwen2-yarn", "qwen3_moe", "granitemoe", "ernie4_5_moe"])
def test_a_decoder(family, tmp_path):
    runner = Runner(tiny_checkpoint(family, tmp_path), "tuned", **FLAGS)
    # By the median, as rounding may tip a router's near-tie, and that token then has other experts.
    assert np.median(logprob_errors(runner, EXPECTED["prompts"][1], EXPECTED[family][1])) < 0.03


def test_an_encoder(tmp_path):
    states = Runner(tiny_checkpoint("bert", tmp_path), "tuned", **FLAGS).encode(EXPECTED["prompts"])
    assert_near(np.array([rows[-1] for rows in states]), np.array(EXPECTED["bert"]), 0.02)


@pytest.mark.parametrize("spelling", ["qwen-vl", "ernie-vl-nested"])
def test_a_model_that_sees(spelling, tmp_path):
    pytest.importorskip("av", reason="The cases include video.")
    from tests.models.vision.test_families import reference
    from tests.vision_cases import chat, openai_messages
    from tests.vision_checkpoints import tiny_vision_checkpoint

    folder = tiny_vision_checkpoint(spelling, tmp_path)
    with LLM(folder, kv_cache_memory_bytes=4 << 20, max_model_len=512, **FLAGS) as llm:
        (reply,) = llm.chat(openai_messages(chat("pictures")), SamplingParams(max_tokens=1, prompt_logprobs=0))
    want = reference(spelling, "pictures", folder)
    errors = np.array([entry.logprob for entry in reply.prompt_logprobs[1:]]) - want["prompt_logprobs"]
    assert np.median(np.abs(errors[want["scored"]])) < 0.03


def test_published_weights():
    expected = reference("smollm2")
    try:
        open_checkpoint(Settings(model=expected["model"]), weights=True)
    except StartupError as error:
        pytest.skip(error.message)
    case = expected["cases"][0]
    assert logprob_errors(Runner(expected["model"], "tuned", **FLAGS), case["prompt"], case).mean() < 0.03
