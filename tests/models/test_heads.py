"""A stored output head counts whatever the config says, as in transformers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cleave.checkpoint import head
from cleave.checkpoint.shards import list_tensors
from tests.checkpoints import as_paddle, decoder_tensors, save_tensors, tiny_config
from tests.models.running import Runner
from tests.models.test_families import DECODERS, assert_is_family, saved_as
from tests.ranks.lockstep import Lockstep
from tests.ranks.test_models import logprobs
from tests.vision_checkpoints import tiny_vision_checkpoint

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
UNTIED = [family for family in DECODERS if not tiny_config(family)["tie_word_embeddings"]]


def only_head(tensors):
    return {HEAD if name == TABLE else name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("family", "ops"), [*((family, "reference") for family in UNTIED), ("llama", "tuned")])
def test_a_head_of_its_own_is_used_though_the_config_says_tied(family, ops, tmp_path):
    folder = saved_as(family, tmp_path, dict, tie_word_embeddings=True)
    assert_is_family(Runner(folder, ops), family, slice(1, 2))


@pytest.mark.parametrize("spelling", ["smolvlm", "qwen-vl"])
def test_so_is_a_vision_models(spelling, tmp_path):
    file = tiny_vision_checkpoint(spelling, tmp_path) / "config.json"
    untied = logprobs(tmp_path, "reference")
    config = json.loads(file.read_text())
    for section in (config, config.get("text_config", {})):
        section["tie_word_embeddings"] = True
    file.write_text(json.dumps(config))
    assert_array_equal(logprobs(tmp_path, "reference"), untied)


@pytest.mark.chaos
def test_ranks_split_whichever_is_the_head(tmp_path):
    own = saved_as("llama", tmp_path / "own", dict, tie_word_embeddings=True)
    alone = saved_as("ernie4_5", tmp_path / "alone", only_head)
    with Lockstep(2) as ranks:
        for folder in (own, alone):
            assert_array_equal(ranks.run(logprobs, folder, "tuned"), logprobs(folder, "tuned"))


@pytest.mark.parametrize("transposed", [True, False])
def test_so_is_paddles_in_either_layout(transposed, tmp_path):
    def change(tensors):
        return as_paddle(tensors) | ({} if transposed else {HEAD: tensors[HEAD]})

    folder = saved_as("ernie4_5_moe", tmp_path, change, tie_word_embeddings=True)
    assert_is_family(Runner(folder), "ernie4_5_moe", slice(1, 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors | {HEAD: tensors[TABLE]},
        lambda tensors: tensors | {HEAD: tensors[TABLE].astype(np.float32)},
        lambda tensors: as_paddle(tensors | {HEAD: tensors[TABLE]}),
        only_head,
    ],
    ids=["equal", "wider", "paddle", "alone"],
)
def test_a_head_that_is_the_table_is_held_once(change, tmp_path):
    runner = Runner(saved_as("ernie4_5", tmp_path, change))
    assert_is_family(runner, "ernie4_5", slice(1, 2))
    assert runner.model._head.weight is runner.model._embedding


@pytest.mark.parametrize("layout", [dict, as_paddle])
def test_one_number_in_the_last_row_makes_a_head_its_own(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_PIECE", 1600)  # several pieces, and a short last one
    tensors = decoder_tensors(tiny_config("ernie4_5"))
    tensors[HEAD] = tensors[TABLE].copy()
    for equal in (True, False):
        save_tensors(layout(tensors), tmp_path)
        assert head.head_is_table(list_tensors([tmp_path / "model.safetensors"])) == equal
        tensors[HEAD][-1, -1] += 1
