"""A model that is split among ranks against the same model on one, which tests/models holds to transformers."""

from unittest import mock

import numpy as np
import pytest

from cleave.checkpoint.shards import Stored
from tests.checkpoints import FAMILIES, decoder_tensors, save_tensors, tiny_checkpoint, tiny_config
from tests.models.agreement import assert_agrees, reference
from tests.models.running import Runner
from tests.ranks.lockstep import Lockstep
from tests.vision_checkpoints import tiny_vision_checkpoint

PROMPT, REPLY = list(range(20, 490, 13)), [7, 500, 255]
MIXTURES = ["granitemoe", "qwen3_moe", "ernie4_5_moe"]
DENSE = [family for family in FAMILIES if family not in ("bert", *MIXTURES)]
SPLITS = [pytest.param(False, id="tensor"), pytest.param(True, id="expert")]
# Neither two nor four ranks divide any of these.
ODD = {"vocab_size": 509, "hidden_size": 67, "intermediate_size": 51, "moe_intermediate_size": 5}
ODD |= dict.fromkeys(("num_local_experts", "num_experts", "moe_num_experts"), 7)


@pytest.fixture(scope="module")
def two():
    with Lockstep(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four():
    with Lockstep(4) as ranks:
        yield ranks


def logprobs(folder, ops, **flags):
    return Runner(folder, ops, threads=1, **flags).logprobs(PROMPT, REPLY)


def assert_as_one_rank(ranks, folder, ops="tuned", **flags):
    split, whole = ranks.run(logprobs, folder, ops, **flags), logprobs(folder, ops, **flags)
    assert np.ptp(whole) > 1
    np.testing.assert_allclose(split, whole, rtol=0, atol=0 if ops == "tuned" else 0.01)


@pytest.mark.parametrize("family", DENSE)
def test_two_ranks_give_the_bits_of_one(two, family, tmp_path):
    assert_as_one_rank(two, tiny_checkpoint(family, tmp_path))


@pytest.mark.parametrize("experts", SPLITS)
@pytest.mark.parametrize("family", MIXTURES)
def test_two_ranks_give_a_mixture_the_bits_of_one(two, family, experts, tmp_path):
    assert_as_one_rank(two, tiny_checkpoint(family, tmp_path), enable_expert_parallel=experts)


@pytest.mark.parametrize("spelling", ["smolvlm", "qwen-vl", "ernie-vl-pt"])
def test_two_ranks_give_a_vision_models_text_the_bits_of_one(two, spelling, tmp_path):
    assert_as_one_rank(two, tiny_vision_checkpoint(spelling, tmp_path))


@pytest.mark.parametrize("experts", SPLITS)
def test_paddles_fused_and_transposed_matrices_are_split_alike(two, experts, tmp_path):
    assert_as_one_rank(two, tiny_checkpoint("ernie4_5_moe", tmp_path, paddle=True), enable_expert_parallel=experts)


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
def test_quantized_shares_give_the_bits_of_one_rank(two, quantization, tmp_path):
    folder = tiny_checkpoint("ernie4_5_moe", tmp_path, tie_word_embeddings=True, **ODD)
    assert_as_one_rank(two, folder, quantization=quantization)


@pytest.mark.parametrize("experts", SPLITS)
def test_reference_ranks_agree_with_one(two, experts, tmp_path):
    folder = tiny_checkpoint("ernie4_5_moe", tmp_path, **ODD)
    assert_as_one_rank(two, folder, "reference", enable_expert_parallel=experts)


@pytest.mark.parametrize(("size", "kv_heads"), [("two", 1), pytest.param("four", 2, marks=pytest.mark.chaos)])
@pytest.mark.parametrize(
    ("family", "experts"), [("llama3", False), ("qwen3", False), ("granitemoe", False), ("ernie4_5_moe", True)]
)
def test_more_ranks_than_kv_heads_and_widths_that_do_not_divide_change_no_bit(
    family, experts, size, kv_heads, request, tmp_path
):
    folder = tiny_checkpoint(family, tmp_path, num_key_value_heads=kv_heads, **ODD)
    assert_as_one_rank(request.getfixturevalue(size), folder, enable_expert_parallel=experts)


def bytes_read(folder, **flags):
    with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        Runner(folder, **flags)
    return sum(call.args[0].size for call in read.call_args_list)


@pytest.mark.parametrize("experts", SPLITS)
def test_a_rank_reads_only_its_share_of_the_weights(two, experts, tmp_path):
    tensors = decoder_tensors(tiny_config("qwen3_moe"))
    save_tensors(tensors, tiny_checkpoint("qwen3_moe", tmp_path))
    whole = ("embed_tokens", "norm", "mlp.gate.")
    share = sum(tensor.nbytes // (1 if any(part in name for part in whole) else 2) for name, tensor in tensors.items())
    assert two.run(bytes_read, tmp_path, enable_expert_parallel=experts) == share


def agreeing_logprobs(name, **flags):
    expected = reference(name)
    runner, case = Runner(expected["model"], "tuned", **flags), expected["cases"][0]
    assert_agrees(runner, case["prompt"], case)
    return runner.logprobs(case["prompt"], REPLY)


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "size", "experts"), [("smollm2", 3, False), ("granite", 2, False), ("granite", 2, True)]
)
def test_published_weights_agree_with_transformers_and_have_the_bits_of_one_rank(name, size, experts):
    with Lockstep(size) as ranks:
        split = ranks.run(agreeing_logprobs, name, enable_expert_parallel=experts)
    np.testing.assert_array_equal(split, agreeing_logprobs(name))
