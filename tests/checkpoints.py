"""Small checkpoints of every text family, with seeded random weights under the publishers' own tensor names."""

import json
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests import tokenizers

SPECIAL = ("<|endoftext|>",)
ADDED = ("<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>")

_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # not hidden size over heads
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 4,
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ERNIE_MOE = {
    "model_type": "ernie4_5_moe",
    "num_hidden_layers": 3,
    "moe_num_experts": 8,
    "moe_k": 3,
    "moe_intermediate_size": 32,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "llama3": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 128},
    },
    "llama-linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen2-yarn": {
        "model_type": "qwen2",
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    },
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "ernie4_5": {"model_type": "ernie4_5", "tie_word_embeddings": True},
    "ernie4_5_moe": _ERNIE_MOE,
    "bert": {"model_type": "bert", "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2},
}


def tiny_checkpoint(
    family: str,
    folder: Path,
    *,
    shards=1,
    paddle=False,
    tokenizer=tokenizers.write_byte_level,
    chat_template=tokenizers.CHATML,
    **fields,
) -> Path:
    """Writes one of FAMILIES to `folder`. `fields` change its config.json, and `paddle` lays it out as -Paddle."""
    config = tiny_config(family, **fields)
    tensors = bert_tensors(config) if family == "bert" else decoder_tensors(config)
    tokenizer(folder, special=SPECIAL, added=ADDED, chat_template=chat_template)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_tensors(as_paddle(tensors) if paddle else tensors, folder, shards)
    return folder


def tiny_config(family, **fields):
    config = _SHAPE | FAMILIES[family] | fields
    decoder_only = ("num_key_value_heads", "head_dim", "rope_theta", "rms_norm_eps") if family == "bert" else ()
    return {name: value for name, value in config.items() if name not in decoder_only}


def random(name, *shape, mean=0.0, deviation=1.0):
    """Seeded by the name, with the generator whose stream NumPy promises never to change."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, deviation, shape)
    return values.astype(ml_dtypes.bfloat16)


def linear(name, outputs, inputs, bias=False, gain=1.0):
    tensors = {f"{name}.weight": random(name, outputs, inputs, deviation=gain * inputs**-0.5)}
    return tensors | ({f"{name}.bias": random(f"{name}.bias", outputs, deviation=0.3)} if bias else {})


def norm(name, size, bias=False):
    tensors = {f"{name}.weight": random(name, size, mean=1.0, deviation=0.3)}
    return tensors | ({f"{name}.bias": random(f"{name}.bias", size, deviation=0.3)} if bias else {})


def gated_mlp(name, hidden, width, bias=False):
    up = linear(f"{name}.gate_proj", width, hidden, bias) | linear(f"{name}.up_proj", width, hidden, bias)
    return up | linear(f"{name}.down_proj", hidden, width, bias)


def decoder_tensors(config, prefix="model"):
    kind, hidden, head = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    bias = config.get("attention_bias", False)
    tensors = linear(f"{prefix}.embed_tokens", config["vocab_size"], hidden, gain=2) | norm(f"{prefix}.norm", hidden)
    if not config["tie_word_embeddings"]:
        tensors |= linear("lm_head", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{index}"
        tensors |= norm(f"{layer}.input_layernorm", hidden) | norm(f"{layer}.post_attention_layernorm", hidden)
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            tensors |= linear(f"{layer}.self_attn.{name}_proj", outputs, hidden, bias or kind.startswith("qwen2"))
        tensors |= linear(f"{layer}.self_attn.o_proj", hidden, queries, bias)
        if kind.startswith("qwen3"):
            tensors |= norm(f"{layer}.self_attn.q_norm", head) | norm(f"{layer}.self_attn.k_norm", head)
        tensors |= _mlp(config, layer, index)
    return tensors


def _mlp(config, layer, index):
    kind, hidden = config["model_type"], config["hidden_size"]
    if kind == "granitemoe":
        moe, count, width = f"{layer}.block_sparse_moe", config["num_local_experts"], config["intermediate_size"]
        return linear(f"{moe}.router.layer", count, hidden, gain=2) | {
            f"{moe}.input_linear.weight": random(f"{moe}.in", count, 2 * width, hidden, deviation=hidden**-0.5),
            f"{moe}.output_linear.weight": random(f"{moe}.out", count, hidden, width, deviation=width**-0.5),
        }
    mlp = f"{layer}.mlp"
    if kind == "qwen3_moe" and index not in config["mlp_only_layers"]:
        return _experts(mlp, config["num_experts"], hidden, config["moe_intermediate_size"])
    if kind == "ernie4_5_moe" and index >= config["moe_layer_start_index"]:
        count, width = config["moe_num_experts"], config["moe_intermediate_size"]
        bias = f"{mlp}.moe_statics.e_score_correction_bias"
        tensors = _experts(mlp, count, hidden, width) | {bias: random(bias, 1, count, deviation=0.1).astype(np.float32)}
        shared = width * config["moe_num_shared_experts"]
        return tensors | (gated_mlp(f"{mlp}.shared_experts", hidden, shared) if shared else {})
    return gated_mlp(mlp, hidden, config["intermediate_size"], config.get("mlp_bias", False))


def _experts(mlp, count, hidden, width):
    tensors = linear(f"{mlp}.gate", count, hidden)
    for expert in range(count):
        tensors |= gated_mlp(f"{mlp}.experts.{expert}", hidden, width)
    return tensors


def bert_tensors(config):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    tensors = norm("embeddings.LayerNorm", hidden, bias=True)
    for table, rows in (
        ("word", "vocab_size"),
        ("position", "max_position_embeddings"),
        ("token_type", "type_vocab_size"),
    ):
        tensors |= linear(f"embeddings.{table}_embeddings", config[rows], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            tensors |= linear(f"{layer}.attention.{name}", hidden, hidden, bias=True)
        tensors |= linear(f"{layer}.intermediate.dense", width, hidden, bias=True)
        tensors |= linear(f"{layer}.output.dense", hidden, width, bias=True)
        for name in ("attention.output", "output"):
            tensors |= norm(f"{layer}.{name}.LayerNorm", hidden, bias=True)
    return tensors


def as_paddle(tensors):
    """Under `ernie.`, with linear layers [in, out], and qkv and gate-and-up fused."""
    tensors = dict(tensors)
    for fused, parts in (("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("up_gate_proj", ("gate_proj", "up_proj"))):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(pieces)
    return {
        re.sub(r"^model\.", "ernie.", name): tensor.T if re.search(r"(_proj|gate|lm_head)\.weight$", name) else tensor
        for name, tensor in tensors.items()
    }


def save_tensors(tensors, folder, shards=1):
    """Shards take the tensors in turn, so that every layer spans them."""
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    places = {name: files[index % shards] if shards > 1 else "model.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
