"""ERNIE 4.5-VL: an encoder, a resampler over space and time, and an ERNIE with experts for text and for vision."""

from functools import cached_property

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from cleave.checkpoint.files import parse
from cleave.checkpoint.processor import image_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import VisionConfig, vision_config
from cleave.errors import StartupError
from cleave.models.ernie import Ernie, ErnieConfig
from cleave.models.layers import GatedMlp, Layer, Mlp, layer_norm, rms_norm
from cleave.models.moe import check_routing, moe, numbered_experts
from cleave.models.rope import make_rotary
from cleave.models.vision.encoder import PlainMlp, VisionLayer, activation, kept, merged, one_segment, qwen_layer
from cleave.models.vision.patches import CLIP_MEAN, CLIP_STD, Frames, Patcher, frame_groups
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Floats, Rotary, Routing
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.preprocessor_pb2 import Pixels

# These take the vision experts, markers included; every other token takes the text experts.
_VISION_TOKENS = [f"<|{kind}_{part}|>" for kind in ("IMAGE", "VIDEO") for part in ("START", "PLACEHOLDER", "END")]


class ErnieVLConfig(ErnieConfig):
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


class ErnieVLModel(Ernie):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, vision = checkpoint.config, vision_config(checkpoint.config)
        self._own, tokenizer = parse(ErnieVLConfig, config.text), load_tokenizer(checkpoint)
        visual = np.isin(np.arange(config.vocab_size), [tokenizer.token_id(text) or -1 for text in _VISION_TOKENS])
        self._serves = [weights.ops.tensors.from_numpy(tokens) for tokens in (~visual, visual)]
        super().__init__(checkpoint, weights, settings)
        if weights.sharding.rank:  # the first rank encodes images alone
            return
        tower, width, side = weights.under_any("vision_model", "model.vision_model"), vision.width, vision.patch_size
        self._vision, joined = vision, width * vision.merge**2
        self.patcher = Patcher(side, vision.merge, image_config(checkpoint), CLIP_MEAN, CLIP_STD)
        self._embed_patches = tower.linear("patch_embed.proj", width, 3 * side**2)
        self._tower = [_layer(tower.under(f"blocks.{index}"), vision) for index in range(vision.layers)]
        self._tower_norm = layer_norm(tower.under("ln"), width, vision.norm_eps)
        resampler = weights.under_any("model.resampler_model", "ernie.resampler_model", "resampler_model")
        self._over_space = _resampling(resampler.under("spatial_linear"), joined, joined, vision.norm_eps)
        self._over_time = _resampling(resampler.under("temporal_linear"), 2 * joined, joined, vision.norm_eps)
        self._project = resampler.linear("mlp", config.hidden_size, joined, bias=True)
        self._projected_norm = rms_norm(resampler.under("after_norm"), config.hidden_size, config.norm_eps)

    @cached_property
    def rotary(self) -> Rotary:
        """The fast pairs of a head read the row and the column in turn, and the slow ones the time."""
        pairs, timed = self.config.head_size // 2, (self.config.rope.mrope_section or (self._own.freq_allocation,))[-1]
        if not 0 <= timed <= pairs:
            raise StartupError(f"config.json gives {timed} rotary pairs to the time, but a head has {pairs}.")
        axes = np.array([1 + pair % 2 for pair in range(pairs - timed)] + [0] * timed, np.int32)
        return make_rotary(self.config, interleaved=True, axes=axes)

    def make_moes(self, mlp: Weights, index: int) -> list[Mlp]:
        own, ops, hidden, count = self._own, mlp.ops, self.config.hidden_size, int(np.max(self._own.moe_num_experts))
        check_routing(own.moe_k, count, self.config.activation)
        if not own.sparse(index):
            return []

        def routed(kind: int, bias: Floats) -> Mlp:
            name, numbers = ("gate.weight", "gate.weight_1")[kind], range(kind * count, (kind + 1) * count)
            stored = mlp.find(name, hidden, count)  # [in, out] in the PyTorch release too
            router = ops.load_matrix(mlp.prefix + name, lambda: np.ascontiguousarray(stored.read().T), exact=True)
            routing = Routing(own.moe_k, True, selection_bias=ops.tensors.from_numpy(bias), serves=self._serves[kind])
            experts = numbered_experts(mlp.under("experts"), numbers, hidden, own.moe_intermediate_size[kind])
            return moe(Linear(ops, router), routing, experts)

        biases = mlp.array("moe_statics.e_score_correction_bias", 2, count)
        parts = [routed(kind, bias) for kind, bias in enumerate(biases)]
        if width := own.moe_intermediate_size[0] * own.moe_num_shared_experts:
            parts.append(GatedMlp(mlp.under("shared_experts"), hidden, width, bias=own.use_bias))
        return parts

    def encode_media(self, pixels: Pixels) -> Floats:
        return np.concatenate([self._encode(pair) for pair in frame_groups(pixels, 2)])

    def _encode(self, pair: Frames) -> Floats:
        """A token spans two frames; an image stands for both."""
        frames = [self._encode_frame(frame[None]) for frame in pair]
        x = self._ops.tensors.from_numpy(np.concatenate([frames[0], frames[-1]], axis=1))
        return kept(self._ops, self._projected_norm(self._project(self._over_time(x))))

    def _encode_frame(self, frame: Frames) -> Floats:
        ops, angles = self._ops, self.patcher.angles(frame, self._vision.head_size)
        x = self._embed_patches(ops.tensors.from_numpy(self.patcher.patches(frame)))
        for layer in self._tower:
            x = layer(x, one_segment(len(angles)), angles)
        return kept(ops, self._over_space(merged(ops, self._tower_norm(x), self._vision.merge**2)))


def _layer(weights: Weights, vision: VisionConfig) -> VisionLayer:
    width = vision.width
    sizes = (width, vision.intermediate_size or int(width * vision.mlp_ratio), width)
    mlp = PlainMlp(weights.under("mlp"), ("fc1", "fc2"), sizes, activation(vision, "quick_gelu"))
    return qwen_layer(vision, weights, layer_norm, mlp)


def _resampling(weights: Weights, inputs: int, outputs: int, eps: float) -> Layer:
    mlp = PlainMlp(weights, ("0", "2"), (inputs, outputs, outputs), "gelu")
    norm = layer_norm(weights.under("3"), outputs, eps)
    return lambda x: norm(mlp(x))
