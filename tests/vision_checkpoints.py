"""Small vision checkpoints with seeded random weights, laid out as their publishers lay them out."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from PIL import ImageFont

from tests.checkpoints import save_tensors
from tests.tokenizers import write_byte_level, write_sentencepiece_model

# Each spelling, and the checkpoint with the same weights that transformers can load.
SPELLINGS = {
    "smolvlm": "smolvlm",
    "smolvlm2": "smolvlm2",
    "qwen-vl": "qwen-vl",
    "qwen-vl-nested": "qwen-vl",
    "ernie-vl-pt": "ernie-vl-nested",
    "ernie-vl-paddle": "ernie-vl-nested",
    "ernie-vl-nested": "ernie-vl-nested",
}
VOCABULARY, HIDDEN, HEADS, KV_HEADS, WIDTH = 512, 64, 4, 2, 48
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,  # low, so that every pair of a head turns within a short prompt
    "bos_token_id": 1,
    "eos_token_id": 4,
}


def tiny_vision_checkpoint(spelling: str, folder: Path) -> Path:
    build = {"smol": _smolvlm, "qwen": _qwen, "erni": _ernie}[spelling[:4]]
    weights = Weights()
    files = build(spelling, folder, weights)
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields))

    save_tensors(weights, folder)
    return folder


class Weights(dict):
    """A tensor's values depend on its name alone."""

    def add(self, name, *shape, mean=0.0, spread=None, dtype=ml_dtypes.bfloat16):
        spread = spread or np.prod(shape[1:]) ** -0.5
        self[name] = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, spread, shape).astype(dtype)

    def linear(self, name, rows, *columns, bias=False):
        self.add(f"{name}.weight", rows, *columns)
        if bias:
            self.add(f"{name}.bias", rows, spread=0.2)

    def norm(self, name, width, bias=False):
        self.add(f"{name}.weight", width, mean=1, spread=0.2)
        if bias:
            self.add(f"{name}.bias", width, spread=0.2)

    def gated(self, name, width, inner, bias=False):
        self.linear(f"{name}.gate_proj", inner, width, bias=bias)
        self.linear(f"{name}.up_proj", inner, width, bias=bias)
        self.linear(f"{name}.down_proj", width, inner, bias=bias)

    def decoder(self, prefix, layers, head_size, *, dense, bias=False, embedding=1.0):
        self.add(f"{prefix}.embed_tokens.weight", VOCABULARY, HIDDEN, spread=embedding)
        self.norm(f"{prefix}.norm", HIDDEN)
        for index in range(layers):
            layer = f"{prefix}.layers.{index}"
            for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                self.linear(f"{layer}.self_attn.{name}_proj", heads * head_size, HIDDEN, bias=bias)
            self.linear(f"{layer}.self_attn.o_proj", HIDDEN, HEADS * head_size)
            self.norm(f"{layer}.input_layernorm", HIDDEN)
            self.norm(f"{layer}.post_attention_layernorm", HIDDEN)
            if index < dense:
                self.gated(f"{layer}.mlp", HIDDEN, 96)

    def rename(self, old, new):
        for name in [name for name in self if name.startswith(old)]:
            self[new + name.removeprefix(old)] = self.pop(name)


def _template(
    image, video, turn="<|im_start|>{{ message.role }}\n", end="<|im_end|>\n", reply="<|im_start|>assistant\n"
):
    return (
        f"{{% for message in messages %}}{turn}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        f"{end}{{% endfor %}}{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )


def _smolvlm(spelling, folder, weights):
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    special = [*cells, "<global-img>", "<fake_token_around_image>", "<end_of_utterance>", "<video>", "<image>"]
    size = write_byte_level(folder, special=special, chat_template=None)

    weights.decoder("model.text_model", 2, 32, dense=2)
    weights.add("lm_head.weight", VOCABULARY, HIDDEN, spread=0.3)
    weights.linear("model.connector.modality_projection.proj", HIDDEN, WIDTH * 4)
    weights.linear("model.vision_model.embeddings.patch_embedding", WIDTH, 3, 8, 8, bias=True)
    weights.add("model.vision_model.embeddings.position_embedding.weight", 16, WIDTH, spread=0.5)
    weights.norm("model.vision_model.post_layernorm", WIDTH, bias=True)
    for layer in (f"model.vision_model.encoder.layers.{index}" for index in range(2)):
        for name in ("q", "k", "v", "out"):
            weights.linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH, bias=True)
        weights.norm(f"{layer}.layer_norm1", WIDTH, bias=True)
        weights.norm(f"{layer}.layer_norm2", WIDTH, bias=True)
        weights.linear(f"{layer}.mlp.fc1", 80, WIDTH, bias=True)
        weights.linear(f"{layer}.mlp.fc2", WIDTH, 80, bias=True)

    kind = "SmolVLM" if spelling == "smolvlm2" else "Idefics3"
    return {
        "config.json": {
            "architectures": [f"{kind}ForConditionalGeneration"],
            "model_type": kind.lower(),
            "image_token_id": size - 1,
            "pad_token_id": 0,
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "text_config": TEXT | {"model_type": "llama", "num_hidden_layers": 2, "head_dim": 32},
            "vision_config": {
                "hidden_size": WIDTH,
                "intermediate_size": 80,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "hidden_act": "gelu_pytorch_tanh",
                "image_size": 32,
                "patch_size": 8,
            },
        },
        "preprocessor_config.json": {
            "image_processor_type": f"{kind}ImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 128},
            "resample": 1,
        },
        "processor_config.json": {"image_seq_len": 4, "processor_class": f"{kind}Processor"},
        "chat_template.json": {"chat_template": _template("<image>", "")},
    }


def _qwen(spelling, folder, weights):
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    size = write_byte_level(folder, special=special, chat_template=None)

    weights.decoder("model", 2, HIDDEN // HEADS, dense=2, bias=True)
    weights.add("lm_head.weight", VOCABULARY, HIDDEN, spread=0.3)
    weights.linear("visual.patch_embed.proj", WIDTH, 3, 2, 14, 14)
    weights.norm("visual.merger.ln_q", WIDTH)
    weights.linear("visual.merger.mlp.0", WIDTH * 4, WIDTH * 4, bias=True)
    weights.linear("visual.merger.mlp.2", HIDDEN, WIDTH * 4, bias=True)
    for block in (f"visual.blocks.{index}" for index in range(3)):
        weights.norm(f"{block}.norm1", WIDTH)
        weights.norm(f"{block}.norm2", WIDTH)
        weights.linear(f"{block}.attn.qkv", WIDTH * 3, WIDTH, bias=True)
        weights.linear(f"{block}.attn.proj", WIDTH, WIDTH, bias=True)
        weights.gated(f"{block}.mlp", WIDTH, 76, bias=True)

    text = TEXT | {"num_hidden_layers": 2, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "tie_word_embeddings": False,
        **{f"{token.strip('<|>').removesuffix('_pad')}_token_id": size - 4 + at for at, token in enumerate(special)},
        "vision_config": {
            "depth": 3,
            "hidden_size": WIDTH,
            "intermediate_size": 76,
            "out_hidden_size": HIDDEN,
            "num_heads": 2,
            "hidden_act": "silu",
            "patch_size": 14,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "window_size": 56,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
    }
    pictures = CLIP | {"min_pixels": 3136, "max_pixels": 40 * 784, "image_processor_type": "Qwen2VLImageProcessor"}
    template = _template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
    if spelling == "qwen-vl":
        return {
            "config.json": config | text,
            "preprocessor_config.json": pictures,
            "chat_template.json": {"chat_template": template},
        }
    weights.rename("model.", "model.language_model.")
    weights.rename("visual.", "model.visual.")
    (folder / "chat_template.jinja").write_text(template)
    sized = CLIP | {"size": {"shortest_edge": 3136, "longest_edge": 40 * 784}}
    return {
        "config.json": config | {"text_config": text},
        "processor_config.json": {"image_processor": sized, "video_processor": sized},
    }


def _ernie(spelling, folder, weights):
    nested = spelling == "ernie-vl-nested"
    special = ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>", "<|VIDEO_START|>", "<|VIDEO_END|>"]
    spot = "<|{0}_START|><|{0}_PLACEHOLDER|><|{0}_END|>" if nested else "<|{0}_START|><|{1}@placeholder|><|{0}_END|>"
    template = _template(
        *(spot.format(kind.upper(), kind) for kind in ("image", "video")),
        turn="{{ message.role | capitalize }}: ",
        end="{{ '\\n' }}",
        reply="Assistant: {{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
    )
    added = ["<think>", "</think>", *["<|VIDEO_PLACEHOLDER|>"] * nested]
    write_sentencepiece_model(folder, special=special, added=added, chat_template=template)
    ids = json.loads((folder / "added_tokens.json").read_text())
    (folder / "Roboto-Regular.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    _ernie_weights(weights)
    if spelling == "ernie-vl-paddle":
        _as_paddle(weights)

    text = TEXT | {"num_hidden_layers": 3, "head_dim": 32, "use_bias": False, "tie_word_embeddings": True}
    text |= {"moe_k": 2, "moe_num_shared_experts": 2, "moe_intermediate_size": [32, 16]}
    vision = {"depth": 2, "hidden_size": WIDTH, "num_heads": 2, "hidden_act": "quick_gelu", "patch_size": 14}
    rope = {"mrope_section": [6, 6, 4]}
    config = {"architectures": ["Ernie4_5_VLMoeForConditionalGeneration"]}
    config |= {f"{token.strip('<|>').lower()}_token_id": ids[token] for token in special[1:]}
    if nested:
        text |= {"moe_num_experts": 4, "mlp_layer_types": ["dense", "sparse", "sparse"], "rope_parameters": rope}
        config |= {"model_type": "ernie4_5_vl_moe", "text_config": text, "tie_word_embeddings": True}
        config |= {"image_token_id": ids[special[0]], "video_token_id": ids[added[-1]]}
        config |= {"vision_config": vision | {"intermediate_size": WIDTH * 4}}
    else:
        config |= text | {"moe_num_experts": [4, 4], "moe_layer_start_index": [1, 1], "moe_layer_end_index": [4, 3]}
        config |= {"model_type": "ernie4_5_moe_vl", "im_patch_id": ids[special[0]], "moe_layer_interval": 1}
        config |= {"spatial_conv_size": 2, "temporal_conv_size": 2, "freq_allocation": 4}
        config |= {"vision_config": vision | {"embed_dim": WIDTH, "hidden_size": 3584, "mlp_ratio": 4}}
        config |= {"rope_scaling": rope | {"type": "default"}} if spelling == "ernie-vl-pt" else {}
    return {
        "config.json": config,
        "preprocessor_config.json": CLIP | {"min_pixels": 3136, "max_pixels": 40 * 784},
        "video_preprocessor_config.json": {"size": {"shortest_edge": 3136, "longest_edge": 40 * 784}, "min_frames": 4},
    }


def _ernie_weights(weights):
    weights.decoder("model", 3, 32, dense=1, embedding=0.2)
    for mlp in ("model.layers.1.mlp", "model.layers.2.mlp"):
        for router in ("weight", "weight_1"):  # [in, out] in the PyTorch release too
            weights.add(f"{mlp}.gate.{router}", HIDDEN, 4, spread=0.2, dtype=np.float32)
        weights.add(f"{mlp}.moe_statics.e_score_correction_bias", 2, 4, spread=0.15, dtype=np.float32)
        weights.gated(f"{mlp}.shared_experts", HIDDEN, 64)
        for expert in range(8):
            weights.gated(f"{mlp}.experts.{expert}", HIDDEN, 32 if expert < 4 else 16)
    weights.linear("vision_model.patch_embed.proj", WIDTH, 3 * 14 * 14)
    weights.norm("vision_model.ln", WIDTH, bias=True)
    for block in (f"vision_model.blocks.{index}" for index in range(2)):
        weights.norm(f"{block}.norm1", WIDTH, bias=True)
        weights.norm(f"{block}.norm2", WIDTH, bias=True)
        weights.linear(f"{block}.attn.qkv", WIDTH * 3, WIDTH, bias=True)
        weights.linear(f"{block}.attn.proj", WIDTH, WIDTH, bias=True)
        weights.linear(f"{block}.mlp.fc1", WIDTH * 4, WIDTH, bias=True)
        weights.linear(f"{block}.mlp.fc2", WIDTH, WIDTH * 4, bias=True)
    for stage, inputs in (("spatial_linear", WIDTH * 4), ("temporal_linear", WIDTH * 8)):
        weights.linear(f"model.resampler_model.{stage}.0", WIDTH * 4, inputs, bias=True)
        weights.linear(f"model.resampler_model.{stage}.2", WIDTH * 4, WIDTH * 4, bias=True)
        weights.norm(f"model.resampler_model.{stage}.3", WIDTH * 4, bias=True)
    weights.linear("model.resampler_model.mlp", HIDDEN, WIDTH * 4, bias=True)
    weights.norm("model.resampler_model.after_norm", HIDDEN)


def _as_paddle(weights):
    """Fused projections, and every linear layer as [in, out]."""
    for fused, parts in (("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("up_gate_proj", ("gate_proj", "up_proj"))):
        for name in [name for name in weights if f".{parts[0]}." in name]:
            pieces = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], fused)] = np.concatenate(pieces)
    for name, array in weights.items():
        if array.ndim == 2 and not any(kept in name for kept in ("embed_tokens", ".gate.", "moe_statics")):
            weights[name] = array.T
    weights.rename("model.", "ernie.")
