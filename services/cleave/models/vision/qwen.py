"""Qwen2.5-VL: an encoder that attends within windows in most layers, before a Qwen2 with three-axis rotary."""

from dataclasses import replace

import numpy as np

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.processor import picture_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import VisionConfig, vision_config
from cleave.errors import StartupError
from cleave.models import qwen
from cleave.models.layers import GatedMlp, RMSNorm
from cleave.models.rope import make_rotary
from cleave.models.transformer import Design, Transformer
from cleave.models.vision.encoder import Block, PlainMlp, activation, convolution, kept, merged, one_segment
from cleave.models.vision.patches import CLIP_MEAN, CLIP_STD, Frames, Patcher, steps
from cleave.models.weights import Weights
from cleave.ops.base import Floats
from cleave.settings import Settings
from cleave.v1.preprocessor_pb2 import Pixels


class QwenVL(Transformer):
    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, vision = checkpoint.config, vision_config(checkpoint.config)
        super().__init__(config, weights, settings.block_size, _design(config))
        if weights.split.rank:  # the first rank encodes pictures alone
            return
        tower, width, side = weights.unsplit().under_any("visual", "model.visual"), vision.width, vision.patch_size
        self._vision, joined = vision, width * vision.merge**2
        self.patcher = Patcher(side, vision.merge, picture_config(checkpoint), CLIP_MEAN, CLIP_STD)
        self._embed_patches = convolution(tower, "patch_embed.proj", width, 3, 2, side, side)
        self._blocks = [_block(tower.under(f"blocks.{index}"), vision) for index in range(vision.layers)]
        self._tower_norm = RMSNorm(tower.under("merger.ln_q"), width, vision.norm_eps)
        self._project = PlainMlp(tower.under("merger.mlp"), ("0", "2"), (joined, joined, config.hidden_size), "gelu")

    def encode_media(self, pixels: Pixels) -> Floats:
        """A patch spans two frames; a picture stands for both."""
        return np.concatenate([self._encode(pair.repeat(2 // len(pair), axis=0)) for pair in steps(pixels, 2)])

    def _encode(self, pair: Frames) -> Floats:
        ops, vision, group = self._ops, self._vision, self._vision.merge**2
        # Sorting the tokens by window makes each window one segment of rows.
        rows, columns = np.indices(self.patcher.grid(pair)) // (vision.window_size // vision.patch_size // vision.merge)
        window = (rows * (columns.max() + 1) + columns).ravel()
        windows = np.cumsum([0, *np.bincount(window) * group], dtype=np.int32)
        order = np.argsort(window.repeat(group), kind="stable")

        x = self._embed_patches(ops.tensors.from_numpy(self.patcher.patches(pair)[order]))
        angles = self.patcher.angles(pair, vision.head_size)[order]
        for index, block in enumerate(self._blocks):
            x = block(x, one_segment(len(order)) if index in vision.fullatt_block_indexes else windows, angles)
        return kept(ops, self._project(merged(ops, self._tower_norm(x), group)))[np.argsort(order[::group])]


def _design(config: ModelConfig) -> Design:
    sections = config.rope.mrope_section or (16, 24, 24)  # pairs that read the time, the row and the column
    if len(sections) != 3 or min(sections) < 0 or sum(sections) != config.head_size // 2:
        raise StartupError(f"config.json: mrope_section must be three counts that add up to {config.head_size // 2}.")
    rotary = make_rotary(config, axes=np.arange(3, dtype=np.int32).repeat(sections))
    return replace(qwen.qwen2_design(config), prefixes=("model.language_model", "model"), rotary=rotary)


def _block(weights: Weights, vision: VisionConfig) -> Block:
    width = vision.width
    return Block(
        vision,
        RMSNorm(weights.under("norm1"), width, vision.norm_eps),
        weights.linear("attn.qkv", 3 * width, width, bias=True),
        weights.linear("attn.proj", width, width, bias=True),
        RMSNorm(weights.under("norm2"), width, vision.norm_eps),
        GatedMlp(weights.under("mlp"), width, vision.intermediate_size or 3420, activation(vision, "silu"), bias=True),
    )
