"""Qwen2.5-VL: an encoder that attends within windows in most layers, before a Qwen2 with M-RoPE."""

from functools import cached_property

import numpy as np

from cleave.checkpoint.processor import image_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import VisionConfig, vision_config
from cleave.errors import StartupError
from cleave.models.layers import GatedMlp, rms_norm
from cleave.models.qwen import Qwen2
from cleave.models.rope import make_rotary
from cleave.models.vision.encoder import (
    PlainMlp,
    VisionLayer,
    activation,
    convolution,
    kept,
    merged,
    one_segment,
    qwen_layer,
)
from cleave.models.vision.patches import CLIP_MEAN, CLIP_STD, Frames, Patcher, frame_groups
from cleave.models.weights import Weights
from cleave.ops.base import Floats, Rotary
from cleave.settings import Settings
from cleave.v1.preprocessor_pb2 import Pixels


class QwenVLModel(Qwen2):
    prefixes = ("model.language_model", "model")

    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, vision = checkpoint.config, vision_config(checkpoint.config)
        super().__init__(checkpoint, weights, settings)
        if weights.sharding.rank:  # the first rank encodes images alone
            return
        tower, width, side = weights.replicated().under_any("visual", "model.visual"), vision.width, vision.patch_size
        self._vision, joined = vision, width * vision.merge**2
        self.patcher = Patcher(side, vision.merge, image_config(checkpoint), CLIP_MEAN, CLIP_STD)
        self._embed_patches = convolution(tower, "patch_embed.proj", width, 3, 2, side, side)
        self._tower = [_layer(tower.under(f"blocks.{index}"), vision) for index in range(vision.layers)]
        self._tower_norm = rms_norm(tower.under("merger.ln_q"), width, vision.norm_eps)
        self._project = PlainMlp(tower.under("merger.mlp"), ("0", "2"), (joined, joined, config.hidden_size), "gelu")

    @cached_property
    def rotary(self) -> Rotary:
        pairs = self.config.head_size // 2
        sections = self.config.rope.mrope_section or (16, 24, 24)  # pairs that read the time, the row and the column
        if len(sections) != 3 or min(sections) < 0 or sum(sections) != pairs:
            raise StartupError(f"config.json: mrope_section must be three counts that add up to {pairs}.")
        return make_rotary(self.config, axes=np.arange(3, dtype=np.int32).repeat(sections))

    def encode_media(self, pixels: Pixels) -> Floats:
        """A patch spans two frames; an image stands for both."""
        return np.concatenate([self._encode(pair.repeat(2 // len(pair), axis=0)) for pair in frame_groups(pixels, 2)])

    def _encode(self, pair: Frames) -> Floats:
        ops, vision, group = self._ops, self._vision, self._vision.merge**2
        # Sorting the tokens by window makes each window one segment of rows.
        rows, columns = np.indices(self.patcher.grid(pair)) // (vision.window_size // vision.patch_size // vision.merge)
        window = (rows * (columns.max() + 1) + columns).ravel()
        windows = np.cumsum([0, *np.bincount(window) * group], dtype=np.int32)
        order = np.argsort(window.repeat(group), kind="stable")

        x = self._embed_patches(ops.tensors.from_numpy(self.patcher.patches(pair)[order]))
        angles = self.patcher.angles(pair, vision.head_size)[order]
        for index, layer in enumerate(self._tower):
            x = layer(x, one_segment(len(order)) if index in vision.fullatt_block_indexes else windows, angles)
        return kept(ops, self._project(merged(ops, self._tower_norm(x), group)))[np.argsort(order[::group])]


def _layer(weights: Weights, vision: VisionConfig) -> VisionLayer:
    sizes = vision.width, vision.intermediate_size or 3420
    mlp = GatedMlp(weights.under("mlp"), *sizes, activation(vision, "silu"), bias=True)
    return qwen_layer(vision, weights, rms_norm, mlp)
