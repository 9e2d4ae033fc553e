"""Builds the model that a checkpoint holds."""

from collections.abc import Callable

from cleave.checkpoint.progress import show_progress
from cleave.checkpoint.shards import list_tensors
from cleave.checkpoint.source import Checkpoint
from cleave.models import bert, ernie, granite, llama, mpnet, qwen, smollm3
from cleave.models.base import Decoder, Encoder
from cleave.models.lora import LoraLayers
from cleave.models.parallel import Sharding
from cleave.models.vision.ernie import ErnieVLModel
from cleave.models.vision.qwen import QwenVLModel
from cleave.models.vision.smolvlm import SmolVLMModel
from cleave.models.weights import Weights
from cleave.ops.base import Ops
from cleave.settings import Settings

# One for each of `cleave.checkpoint.config.ARCHITECTURES`.
FAMILIES: dict[str, Callable[[Checkpoint, Weights, Settings], Decoder | Encoder]] = {
    "bert": bert.Bert,
    "ernie4_5": ernie.Ernie,
    "ernie4_5_moe": ernie.ErnieMoe,
    "ernie4_5_moe_vl": ErnieVLModel,
    "ernie4_5_vl_moe": ErnieVLModel,
    "granitemoe": granite.GraniteMoe,
    "idefics3": SmolVLMModel,
    "llama": llama.Llama,
    "mpnet": mpnet.MPNet,
    "qwen2": qwen.Qwen2,
    "qwen2_5_vl": QwenVLModel,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "roberta": bert.Roberta,
    "smollm3": smollm3.SmolLM3,
    "smolvlm": SmolVLMModel,
    "xlm-roberta": bert.Roberta,
}


def load_model(checkpoint: Checkpoint, ops: Ops, settings: Settings, *, progress: bool = True) -> Decoder | Encoder:
    """Reads one tensor at a time, to need little more than the model. `progress` allows a bar on a terminal."""
    stored = list_tensors(checkpoint.shards)
    # Only Baidu's -Paddle checkpoints keep the text model under this name.
    paddle = "ernie.embed_tokens.weight" in stored
    sharding = Sharding(ops.group.rank, ops.group.size, settings.enable_expert_parallel) if ops.group else Sharding()
    with show_progress("Loading weights", checkpoint.weight_bytes, bar=progress) as advance:
        weights = Weights(ops, stored, advance, sharding, LoraLayers(ops, stored), transposed=paddle)
        model = FAMILIES[checkpoint.config.model_type](checkpoint, weights, settings)
    model.lora = weights.lora
    ops.finish_loading()
    return model
