"""Weights that do not match their config end loading with a line that names the cause."""

import numpy as np
import pytest

from cleave.errors import StartupError
from tests.checkpoints import decoder_tensors, save_tensors, tiny_checkpoint, tiny_config
from tests.models.running import Runner


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.embed_tokens.weight"),
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("qwen2", "model.layers.0.self_attn.v_proj.bias"),
        ("qwen3_moe", "model.layers.2.mlp.experts.7.up_proj.weight"),
        ("ernie4_5_moe", "model.layers.1.mlp.moe_statics.e_score_correction_bias"),
    ],
)
def test_missing_tensor_is_named(family, name, tmp_path):
    tensors = decoder_tensors(tiny_config(family))
    del tensors[name]
    save_tensors(tensors, tiny_checkpoint(family, tmp_path))
    with pytest.raises(StartupError, match=f"lacks the tensor {name}"):
        Runner(tmp_path)


def test_wrong_shape_is_named_with_both_shapes(tmp_path):
    save_tensors(decoder_tensors(tiny_config("llama")), tiny_checkpoint("llama", tmp_path, intermediate_size=128))
    with pytest.raises(StartupError, match=r"layers.0.mlp.gate_proj.weight .* \[96, 64\], .* \[128, 64\]"):
        Runner(tmp_path)


def test_quantized_tensor_that_the_config_does_not_declare_is_refused(tmp_path):
    tensors = decoder_tensors(tiny_config("llama"))
    tensors["lm_head.weight"] = np.zeros((512, 64), np.int8)
    save_tensors(tensors, tiny_checkpoint("llama", tmp_path))
    with pytest.raises(StartupError, match=r"lm_head.weight .* I8"):
        Runner(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "9 experts .* only 8"),
        ("ernie4_5_moe", {"moe_k": None}, "lacks the field moe_k"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries for 2 layers"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type cannot be 'relative_key'"),
    ],
)
def test_bad_field_of_a_family_is_named(family, fields, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        Runner(tiny_checkpoint(family, tmp_path, **fields))
