"""LoRA on the GPU's kernels: the operation's own tests, and whole models against peft."""

import numpy as np
import pytest

from cleave import LLM, LoRARequest, SamplingParams
from tests.adapters.folders import cases, write_adapter, write_base
from tests.ops.test_lora import *  # noqa: F403

DENSE = ["all-linear", "head", "rslora"]
FLAGS = {"device": "gpu", "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 4 << 20, "max_model_len": 256}


@pytest.mark.parametrize(
    ("names", "quantization"), [(DENSE, None), (DENSE, "wint8"), (["experts", "shared-experts"], None)]
)
def test_a_mixed_batch_agrees_with_peft_and_has_each_reply_s_own_bits(tmp_path, names, quantization):
    base = write_base(names[0], tmp_path / "base")
    loras = [LoRARequest(name, at, write_adapter(name, tmp_path / name, base)) for at, name in enumerate(names, 1)]
    replies = [cases()[name]["replies"][1] for name in names]
    prompts = [reply["prompt"] + reply["tokens"] for reply in replies]
    scored = SamplingParams(max_tokens=2, temperature=0, logprobs=1, prompt_logprobs=0)
    with LLM(base, quantization=quantization, **FLAGS) as llm:
        plain = llm.generate(prompts[0], scored)
        alone = [
            llm.generate(prompt, scored, lora_request=lora)[0] for prompt, lora in zip(prompts, loras, strict=True)
        ]
        assert llm.generate([*prompts, prompts[0]], scored, lora_request=[*loras, None]) == alone + plain
    for result, reply in zip(alone, replies, strict=True):
        errors = np.array([entry.logprob for entry in result.prompt_logprobs[-12:]]) - reply["logprobs"]
        assert np.median(np.abs(errors)) < (0.1 if quantization else 0.03)
