"""What adapters compute: against peft, and bit for bit the same whatever runs beside them."""

from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from cleave import LLM, AsyncLLM, LoRARequest, SamplingParams
from cleave.adapters.files import read_adapter
from cleave.errors import CleaveError
from tests.adapters.folders import CONFIG, PREFIX, WEIGHTS, cases, write_adapter, write_base
from tests.cluster.launch import SMOL
from tests.models.agreement import TOLERANCE
from tests.models.running import BOTH_OPS
from tests.vision_cases import chat, openai_messages
from tests.vision_checkpoints import tiny_vision_checkpoint

OF_LLAMA = ["all-linear", "default", "rslora", "patterns", "one-layer", "head"]
OF_EXPERTS = ["experts", "qwen-experts", "one-stack", "granite-experts"]
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
SAMPLED = SamplingParams(n=2, seed=3, max_tokens=20, ignore_eos=True, logprobs=2)
PROMPT = [7, 8, 9] * 15  # which prompt lookup finds draft tokens in


@pytest.fixture
def load(cache_dir):
    return partial(LLM, cache_dir=cache_dir, threads=1, max_model_len=512, kv_cache_memory_bytes=32 << 20)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base("head", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def loras(base, tmp_path_factory):
    return [LoRARequest(case, 1, write_adapter(case, tmp_path_factory.mktemp(case), base)) for case in OF_LLAMA]


def logprobs(llm, case, lora):
    """Of peft's own replies."""
    replies = cases()[case]["replies"]
    results = llm.generate([reply["prompt"] + reply["tokens"] for reply in replies], SCORED, lora_request=lora)
    return np.array([[entry.logprob for entry in result.prompt_logprobs[-12:]] for result in results])


def errors(llm, case, lora):
    return np.abs(logprobs(llm, case, lora) - [reply["logprobs"] for reply in cases()[case]["replies"]])


def assert_agrees(llm, case, lora):
    assert errors(llm, case, lora).max() < TOLERANCE < errors(llm, case, None).max() / 4, case


def outputs(results):
    return [result.outputs for result in results]


@pytest.mark.parametrize("ops", BOTH_OPS)
def test_ranks_scales_patterns_and_layers_agree_with_peft(load, base, loras, ops):
    with load(base, ops=ops, max_num_batched_tokens=24) as llm:
        for lora in loras:
            assert_agrees(llm, lora.lora_name, lora)


@pytest.mark.parametrize("case", ["tied-head", "moe", "shared-experts", *OF_EXPERTS])
@pytest.mark.parametrize("ops", BOTH_OPS)
def test_other_families_agree_with_peft(load, tmp_path, case, ops):
    base = write_base(case, tmp_path)
    with load(base, ops=ops) as llm:
        assert_agrees(llm, case, LoRARequest(case, 1, write_adapter(case, tmp_path / "lora", base)))


def test_experts_that_were_saved_one_by_one_agree_too_and_keep_their_bits_in_a_mixed_batch(load, tmp_path):
    """As peft saves them with transformers 4, which has a linear layer for each."""
    base, stacked = write_base("experts", tmp_path / "base"), write_adapter("experts", tmp_path / "stacked")
    tensors = {}
    for name, (a, b, scale) in read_adapter(stacked).factors.items():
        parts = [name.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in name else [name]
        for part, own in zip(parts, np.split(b * scale, len(parts)), strict=True):
            tensors[f"{PREFIX}{part}.lora_A.weight"] = np.pad(a, ((0, 16 - len(a)), (0, 0)))
            tensors[f"{PREFIX}{part}.lora_B.weight"] = np.pad(own, ((0, 0), (0, 16 - len(a))))
    (apart := tmp_path / "apart").mkdir()
    save_file(tensors, apart / WEIGHTS)
    (apart / CONFIG).write_text('{"r": 16, "lora_alpha": 16}')
    asked = [None, LoRARequest("apart", 1, apart), LoRARequest("other", 2, write_adapter("experts", stacked, seed="2"))]
    with load(base, enable_prefix_caching=False, max_num_batched_tokens=50) as llm:
        alone = [llm.generate(PROMPT, SAMPLED, lora_request=lora)[0].outputs for lora in asked]
        assert outputs(llm.generate([PROMPT] * 6, SAMPLED, lora_request=asked * 2)) == alone * 2
        assert_agrees(llm, "experts", asked[1])


def test_published_weights_agree_with_peft(tmp_path, cache_dir):
    with LLM(SMOL, max_model_len=512) as llm:
        assert_agrees(llm, "smollm2", LoRARequest("real", 1, write_adapter("smollm2", tmp_path)))


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
def test_on_a_quantized_base_it_adds_no_error_of_its_own(load, base, loras, quantization):
    """Quantizing moves the logprobs with an adapter about as far from peft's as it moves the base model's own."""
    with load(base) as whole, load(base, quantization=quantization) as llm:
        rounding = np.abs(logprobs(llm, "all-linear", None) - logprobs(whole, "all-linear", None)).mean()
        error = errors(llm, "all-linear", loras[0]).mean()
        assert error < 2 * rounding and error < errors(llm, "all-linear", None).mean() / 2


def test_an_encoder_agrees_with_peft_beside_the_base_model(load, tmp_path):
    case, lora = cases()["bert"], LoRARequest("bert", 1, write_adapter("bert", tmp_path / "lora"))
    with LLM(write_base("bert", tmp_path / "base")) as llm:
        embed = partial(llm.embed, normalize=False)
        plain, adapted = embed([case["prompt"]] * 2, lora_request=[None, lora])
        assert [plain, adapted] == embed(case["prompt"]) + embed(case["prompt"], lora_request=lora)
    np.testing.assert_allclose(adapted.embedding, case["cls"], atol=1e-3)
    assert np.abs(np.array(plain.embedding) - case["cls"]).max() > 0.1


@pytest.mark.parametrize(("case", "spelling"), [("smolvlm",) * 2, ("qwen-vl",) * 2, ("qwen-vl", "qwen-vl-nested")])
def test_a_vision_encoder_is_adapted_too(load, tmp_path, case, spelling):
    lora = LoRARequest(case, 1, write_adapter(case, tmp_path / "lora"))
    with load(tiny_vision_checkpoint(spelling, tmp_path)) as llm:
        (result,) = llm.chat(openai_messages(chat("pictures")), SCORED, lora_request=lora)
    scores = [entry.logprob for entry in result.prompt_logprobs[1:]]
    np.testing.assert_allclose(scores, cases()[case]["prompt_logprobs"], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_a_reply_has_the_same_bits_alone_in_a_mixed_batch_and_with_few_slots(load, base, loras, quantization):
    asked = [None, *loras]
    with load(base, quantization=quantization, enable_prefix_caching=False, speculative_tokens=0) as llm:
        alone = [llm.generate(PROMPT, SAMPLED, lora_request=lora)[0].outputs for lora in asked]
    assert len(set(map(repr, alone))) == len(asked)
    for flags in ({"threads": 2}, {"max_loras": 2, "max_num_batched_tokens": 17}, {"max_loras": 1}):
        with load(base, quantization=quantization, **flags) as llm:
            assert outputs(llm.generate([PROMPT] * 3 * len(asked), SAMPLED, lora_request=asked * 3)) == alone * 3
            assert llm.generate(PROMPT, SAMPLED, lora_request=loras[-1])[0].outputs == alone[-1]


def test_a_cached_prefix_belongs_to_the_adapter_s_content(load, base, tmp_path):
    one, copy = (LoRARequest("same", 1, write_adapter("default", tmp_path / name)) for name in "ab")
    with load(base) as llm:

        def cached(lora):
            return llm.generate(PROMPT, SamplingParams(max_tokens=1), lora_request=lora)[0].num_cached_tokens

        assert [cached(None), cached(one), cached(copy), cached(None)] == [0, 0, 32, 32]
        write_adapter("default", one.lora_path, lora_alpha=9)
        write_adapter("default", copy.lora_path, seed="retrained")
        assert [cached(one), cached(copy)] == [0, 0]


def test_blocks_on_disk_belong_to_the_adapter_s_content(load, base, loras, tmp_path):
    prompt, flags = list(range(5, 406)), {"kv_disk_dir": tmp_path, "kv_disk_bytes": 64 << 20}
    with load(base, **flags) as llm:
        first = llm.generate(prompt, SAMPLED, lora_request=loras[0])
    with load(base, **flags) as llm:
        again, plain, other = (llm.generate(prompt, SAMPLED, lora_request=each) for each in (loras[0], None, loras[1]))
    assert [result.num_cached_tokens for result in first + again + plain + other] == [0, 400, 0, 0]
    assert outputs(again) == outputs(first)


@pytest.mark.models
@pytest.mark.parametrize(("case", "whole"), [("tied-head", False), ("experts", False), ("experts", True)])
def test_other_families_give_the_same_bits_on_parallel_ranks(load, tmp_path, case, whole):
    base, results = write_base(case, tmp_path / "base"), []
    lora = LoRARequest(case, 1, write_adapter(case, tmp_path / "lora", base))
    for size in (1, 4):
        with load(base, tensor_parallel_size=size, enable_expert_parallel=size > 1 and whole) as llm:
            results.append(outputs(llm.generate([PROMPT] * 2, SAMPLED, lora_request=[lora, None])))
    assert results[0] == results[1]


def test_a_group_of_ranks_gives_the_bits_of_one(load, base, loras):
    asked = [None, *loras]
    results = []
    for flags in ({}, {"tensor_parallel_size": 2, "max_loras": 3}):
        with load(base, **flags) as llm:
            results.append(outputs(llm.generate([PROMPT] * len(asked), SAMPLED, lora_request=asked)))
    assert results[0] == results[1]


async def test_streams_take_adapters_by_request_or_by_name(load, base, loras, cache_dir):
    greedy, lora = SamplingParams(temperature=0, max_tokens=12), loras[0]
    reply = cases()[lora.lora_name]["replies"][1]
    async with AsyncLLM(base, cache_dir=cache_dir, lora_modules=[f"mine={lora.lora_path}"], enable_lora=True) as llm:
        for asked in (lora, "mine"):
            parts = [part async for part in llm.generate(reply["prompt"], greedy, lora_request=asked)]
            assert [token for part in parts for token in part.outputs[0].token_ids] == reply["tokens"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_adapter_that_overflows_gives_an_error_and_no_vector(load, base, tmp_path):
    with load(base) as llm:
        with pytest.raises(CleaveError, match="NaN or infinity"):
            llm.embed([PROMPT], lora_request=LoRARequest("a", 1, write_adapter("default", tmp_path, lora_alpha=1e300)))
        assert np.isfinite(llm.embed([PROMPT])[0].embedding).all()
