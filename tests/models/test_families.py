"""Every text family against transformers, on small checkpoints of random weights."""

import json

import numpy as np
import pytest

from cleave.checkpoint.config import ARCHITECTURES
from cleave.errors import InvalidRequest
from cleave.models.loading import FAMILIES as BUILDERS
from tests.checkpoints import FAMILIES, as_paddle, decoder_tensors, save_tensors, tiny_checkpoint, tiny_config
from tests.models.agreement import assert_agrees, reference
from tests.models.running import BOTH_OPS, Runner

EXPECTED = reference("families")
DECODERS = [family for family in FAMILIES if family != "bert"]


def assert_is_family(runner, family, prompts=slice(None)):
    for prompt, case in zip(EXPECTED["prompts"][prompts], EXPECTED[family][prompts], strict=True):
        assert_agrees(runner, prompt, case)


def saved_as(family, folder, change, **fields):
    tiny_checkpoint(family, folder, **fields)
    save_tensors(change(decoder_tensors(tiny_config(family))), folder)
    return folder


def test_every_accepted_architecture_can_be_built():
    assert BUILDERS.keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize(("ops", "shards"), [("reference", 1), ("tuned", 3)])
@pytest.mark.parametrize("family", DECODERS)
def test_family_agrees_with_transformers(family, ops, shards, tmp_path):
    assert_is_family(Runner(tiny_checkpoint(family, tmp_path, shards=shards), ops), family)


@pytest.mark.parametrize("ops", BOTH_OPS)
def test_bert_agrees_with_transformers(ops, tmp_path):
    states = Runner(tiny_checkpoint("bert", tmp_path), ops).encode(EXPECTED["prompts"])
    np.testing.assert_allclose([rows[-1] for rows in states], EXPECTED["bert"], atol=0.01)


@pytest.mark.parametrize("ops", BOTH_OPS)
@pytest.mark.parametrize("family", ["ernie4_5", "ernie4_5_moe"])
def test_paddle_layout_is_the_same_model(family, ops, tmp_path):
    assert_is_family(Runner(tiny_checkpoint(family, tmp_path, paddle=True, shards=2), ops), family, slice(1, 2))


def test_bfloat16_saved_by_paddle_as_integers_is_the_same_model(tmp_path):
    def as_bits(tensors):
        return {name: t.view(np.uint16) if t.itemsize == 2 else t for name, t in as_paddle(tensors).items()}

    assert_is_family(Runner(saved_as("ernie4_5_moe", tmp_path, as_bits)), "ernie4_5_moe", slice(1, 2))


@pytest.mark.parametrize("ops", BOTH_OPS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_float_types_are_the_same_model(dtype, ops, tmp_path):
    folder = saved_as("qwen3_moe", tmp_path, lambda tensors: {name: t.astype(dtype) for name, t in tensors.items()})
    assert_is_family(Runner(folder, ops), "qwen3_moe", slice(1, 2))


def test_experts_saved_as_one_stack_are_the_same_model(tmp_path):
    def stacked(tensors):
        for experts in ("model.layers.0.mlp.experts", "model.layers.2.mlp.experts"):
            gate, up, down = (
                np.stack([tensors.pop(f"{experts}.{number}.{part}_proj.weight") for number in range(8)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
        return tensors

    assert_is_family(Runner(saved_as("qwen3_moe", tmp_path, stacked)), "qwen3_moe", slice(1, 2))


@pytest.mark.parametrize(
    ("family", "field"),
    [("qwen3", "tie_word_embeddings"), ("llama", "tie_word_embeddings"), ("ernie4_5_moe", "moe_num_shared_experts")],
)
def test_weights_settle_what_the_config_leaves_out(family, field, tmp_path):
    file = tiny_checkpoint(family, tmp_path) / "config.json"
    file.write_text(json.dumps({name: value for name, value in tiny_config(family).items() if name != field}))
    assert_is_family(Runner(tmp_path), family, slice(1, 2))


@pytest.mark.parametrize("architecture", ["LlamaModel", "LlamaForCausalLM"])
def test_decoder_saved_without_its_head_loads_but_cannot_generate(tmp_path, architecture):
    def headless(tensors):
        return {name.removeprefix("model."): t for name, t in tensors.items() if name != "lm_head.weight"}

    folder = saved_as("llama", tmp_path, headless, architectures=[architecture])
    if architecture == "LlamaForCausalLM":  # as sentence-transformers saves it
        (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]')
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    runner = Runner(folder)
    assert not runner.checkpoint.config.generates
    with pytest.raises(InvalidRequest, match="only makes embeddings"):
        runner.logprobs([5], [6])
