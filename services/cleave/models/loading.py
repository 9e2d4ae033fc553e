"""Builds the model that a checkpoint holds."""

from collections.abc import Callable

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.progress import show_progress
from cleave.checkpoint.shards import list_tensors
from cleave.checkpoint.source import Checkpoint
from cleave.models import bert, ernie, granite, llama, qwen, smollm3
from cleave.models.base import Decoder, Encoder
from cleave.models.parallel import Split
from cleave.models.transformer import Design, Transformer
from cleave.models.vision.ernie import ErnieVL
from cleave.models.vision.qwen import QwenVL
from cleave.models.vision.smolvlm import SmolVLM
from cleave.models.weights import Weights
from cleave.ops.base import Ops
from cleave.settings import Settings

Build = Callable[[Checkpoint, Weights, Settings], Decoder | Encoder]


def _text(design: Callable[[ModelConfig], Design]) -> Build:
    return lambda checkpoint, weights, settings: Transformer(
        checkpoint.config, weights, settings.block_size, design(checkpoint.config)
    )


# One for each of `cleave.checkpoint.config.ARCHITECTURES`.
FAMILIES: dict[str, Build] = {
    "bert": lambda checkpoint, weights, settings: bert.Bert(checkpoint.config, weights),
    "ernie4_5": _text(ernie.dense_design),
    "ernie4_5_moe": _text(ernie.moe_design),
    "ernie4_5_moe_vl": ErnieVL,
    "ernie4_5_vl_moe": ErnieVL,
    "granitemoe": _text(granite.design),
    "idefics3": SmolVLM,
    "llama": _text(llama.design),
    "qwen2": _text(qwen.qwen2_design),
    "qwen2_5_vl": QwenVL,
    "qwen3": _text(qwen.qwen3_design),
    "qwen3_moe": _text(qwen.qwen3_moe_design),
    "smollm3": _text(smollm3.design),
    "smolvlm": SmolVLM,
}


def load_model(checkpoint: Checkpoint, ops: Ops, settings: Settings, *, progress: bool = True) -> Decoder | Encoder:
    """Reads one tensor at a time, to need little more than the model. `progress` allows a bar on a terminal."""
    stored = list_tensors(checkpoint.shards)
    # Only Baidu's -Paddle checkpoints keep the text model under this name.
    paddle = "ernie.embed_tokens.weight" in stored
    split = Split(ops.group.rank, ops.group.size, settings.enable_expert_parallel) if ops.group else Split()
    with show_progress("Loading weights", checkpoint.weight_bytes, bar=progress) as advance:
        weights = Weights(ops, stored, advance, split, transposed=paddle)
        model = FAMILIES[checkpoint.config.model_type](checkpoint, weights, settings)
    ops.finish_loading()
    return model
