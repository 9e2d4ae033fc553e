"""ERNIE 4.5-VL: an encoder, a resampler over space and time, and an ERNIE with experts for text and for vision."""

from dataclasses import replace
from functools import reduce

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from cleave.checkpoint.files import Section, parse
from cleave.checkpoint.processor import picture_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import VisionConfig, vision_config
from cleave.errors import StartupError
from cleave.models import ernie
from cleave.models.layers import Experts, GatedMlp, LayerNorm, Mlp, RMSNorm, check_routing, expert_stacks
from cleave.models.rope import make_rotary
from cleave.models.transformer import Design, Transformer
from cleave.models.vision.encoder import Block, Layer, PlainMlp, activation, kept, merged, one_segment
from cleave.models.vision.patches import CLIP_MEAN, CLIP_STD, Frames, Patcher, steps
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Floats, Routing
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.preprocessor_pb2 import Pixels

# These take the vision experts, markers included; every other token takes the text experts.
_VISION_TOKENS = [f"<|{kind}_{part}|>" for kind in ("IMAGE", "VIDEO") for part in ("START", "PLACEHOLDER", "END")]


class _Mixture(Section):
    """Of two values, the first is for text and the second for vision."""

    moe_num_experts: PositiveInt | tuple[PositiveInt, PositiveInt]
    moe_intermediate_size: tuple[PositiveInt, PositiveInt]
    moe_k: PositiveInt
    moe_num_shared_experts: NonNegativeInt = 0
    moe_layer_start_index: int | tuple[int, int] = 1
    moe_layer_end_index: int | tuple[int, int] = -1  # inclusive; -1 is the last layer
    moe_layer_interval: PositiveInt = 1
    mlp_layer_types: tuple[str, ...] = ()
    freq_allocation: NonNegativeInt = 20  # the pairs of a head that read the time

    def sparse(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer : layer + 1] == ("sparse",)
        first, last = int(np.min(self.moe_layer_start_index)), int(np.max(self.moe_layer_end_index))
        return first <= layer and (last == -1 or layer <= last) and (layer + 1) % self.moe_layer_interval == 0


class ErnieVL(Transformer):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, vision = checkpoint.config, vision_config(checkpoint.config)
        super().__init__(config, weights, settings.block_size, _design(checkpoint, weights))
        if weights.split.rank:  # the first rank encodes pictures alone
            return
        tower, width, side = weights.under_any("vision_model", "model.vision_model"), vision.width, vision.patch_size
        self._vision, joined = vision, width * vision.merge**2
        self.patcher = Patcher(side, vision.merge, picture_config(checkpoint), CLIP_MEAN, CLIP_STD)
        self._embed_patches = tower.linear("patch_embed.proj", width, 3 * side**2)
        self._blocks = [_block(tower.under(f"blocks.{index}"), vision) for index in range(vision.layers)]
        self._tower_norm = LayerNorm(tower.under("ln"), width, vision.norm_eps)
        resampler = weights.under_any("model.resampler_model", "ernie.resampler_model", "resampler_model")
        self._over_space = _resampling(resampler.under("spatial_linear"), joined, joined, vision.norm_eps)
        self._over_time = _resampling(resampler.under("temporal_linear"), 2 * joined, joined, vision.norm_eps)
        self._project = resampler.linear("mlp", config.hidden_size, joined, bias=True)
        self._projected_norm = RMSNorm(resampler.under("after_norm"), config.hidden_size, config.norm_eps)

    def encode_media(self, pixels: Pixels) -> Floats:
        return np.concatenate([self._encode(pair) for pair in steps(pixels, 2)])

    def _encode(self, pair: Frames) -> Floats:
        """A token spans two frames; a picture stands for both."""
        frames = [self._encode_frame(frame[None]) for frame in pair]
        x = self._ops.tensors.from_numpy(np.concatenate([frames[0], frames[-1]], axis=1))
        return kept(self._ops, self._projected_norm(self._project(self._over_time(x))))

    def _encode_frame(self, frame: Frames) -> Floats:
        ops, angles = self._ops, self.patcher.angles(frame, self._vision.head_size)
        x = self._embed_patches(ops.tensors.from_numpy(self.patcher.patches(frame)))
        for block in self._blocks:
            x = block(x, one_segment(len(angles)), angles)
        return kept(ops, self._over_space(merged(ops, self._tower_norm(x), self._vision.merge**2)))


def _design(checkpoint: Checkpoint, weights: Weights) -> Design:
    config, ops, tokenizer = checkpoint.config, weights.ops, load_tokenizer(checkpoint)
    dense, moe, hidden = ernie.dense_design(config), parse(_Mixture, config.text), config.hidden_size
    count = int(np.max(moe.moe_num_experts))
    check_routing(moe.moe_k, count, config.activation)
    visual = np.isin(np.arange(config.vocab_size), [tokenizer.token_id(text) or -1 for text in _VISION_TOKENS])
    serves = [ops.tensors.from_numpy(~visual), ops.tensors.from_numpy(visual)]

    def group(mlp: Weights, kind: int, bias: Floats) -> Mlp:
        name = ("gate.weight", "gate.weight_1")[kind]
        stored = mlp.find(name, hidden, count)  # [in, out] in the PyTorch release too
        router = ops.load_matrix(mlp.prefix + name, lambda: np.ascontiguousarray(stored.read().T), exact=True)
        routing = Routing(moe.moe_k, normalize=True, selection_bias=ops.tensors.from_numpy(bias), serves=serves[kind])
        numbers = range(kind * count, (kind + 1) * count)
        stacks = expert_stacks(mlp.under("experts"), numbers, hidden, moe.moe_intermediate_size[kind])
        return Experts(Linear(ops, router), routing, stacks)

    def experts(layer: Weights, index: int) -> Mlp | None:
        if not moe.sparse(index):
            return None
        mlp, width = layer.under("mlp"), moe.moe_intermediate_size[0] * moe.moe_num_shared_experts
        biases = mlp.array("moe_statics.e_score_correction_bias", 2, count)
        parts = [group(mlp, kind, bias) for kind, bias in enumerate(biases)]
        if width:
            parts.append(GatedMlp(mlp.under("shared_experts"), hidden, width, bias=dense.mlp_bias))
        return lambda x, batch: reduce(ops.add, (part(x, batch) for part in parts))

    # The fast pairs of a head read the row and the column in turn, and the slow ones the time.
    pairs, timed = config.head_size // 2, (config.rope.mrope_section or (moe.freq_allocation,))[-1]
    if not 0 <= timed <= pairs:
        raise StartupError(f"config.json gives {timed} rotary pairs to the time, but a head has {pairs}.")
    axes = np.array([1 + pair % 2 for pair in range(pairs - timed)] + [0] * timed, np.int32)
    return replace(dense, rotary=make_rotary(config, interleaved=True, axes=axes), experts=experts)


def _block(weights: Weights, vision: VisionConfig) -> Block:
    width = vision.width
    sizes = (width, vision.intermediate_size or int(width * vision.mlp_ratio), width)
    return Block(
        vision,
        LayerNorm(weights.under("norm1"), width, vision.norm_eps),
        weights.linear("attn.qkv", 3 * width, width, bias=True),
        weights.linear("attn.proj", width, width, bias=True),
        LayerNorm(weights.under("norm2"), width, vision.norm_eps),
        PlainMlp(weights.under("mlp"), ("fc1", "fc2"), sizes, activation(vision, "quick_gelu")),
    )


def _resampling(weights: Weights, inputs: int, outputs: int, eps: float) -> Layer:
    mlp = PlainMlp(weights, ("0", "2"), (inputs, outputs, outputs), "gelu")
    norm = LayerNorm(weights.under("3"), outputs, eps)
    return lambda x: norm(mlp(x))
