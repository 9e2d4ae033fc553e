"""SmolVLM (Idefics3): SigLIP over each tile, with squares of its patches projected to tokens of a Llama."""

import numpy as np

from cleave.checkpoint.processor import image_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import VisionConfig, vision_config
from cleave.models.layers import layer_norm
from cleave.models.llama import Llama
from cleave.models.vision.encoder import PlainMlp, VisionLayer, activation, convolution, kept, merged, one_segment
from cleave.models.vision.patches import Frames, Patcher, frame_groups
from cleave.models.weights import Weights
from cleave.ops.base import Floats
from cleave.settings import Settings
from cleave.v1.preprocessor_pb2 import Pixels


class SmolVLMModel(Llama):
    prefixes = ("model.text_model",)

    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        config, vision = checkpoint.config, vision_config(checkpoint.config)
        super().__init__(checkpoint, weights, settings)
        if weights.sharding.rank:  # the first rank encodes images alone
            return
        tower, width, side = weights.under("model.vision_model"), vision.width, vision.patch_size
        self._group = vision.merge**2
        self.patcher = Patcher(side, vision.merge, image_config(checkpoint), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))

        self._embed_patches = convolution(tower, "embeddings.patch_embedding", width, 3, side, side)
        across = vision.image_size // side
        table = tower.array("embeddings.position_embedding.weight", across**2, width)
        table += tower.array("embeddings.patch_embedding.bias", width)
        rows, columns = self.patcher.places(across // vision.merge, across // vision.merge).T
        self._places = self._ops.tensors.from_numpy(table[rows * across + columns])
        self._tower = [_layer(tower.under(f"encoder.layers.{index}"), vision) for index in range(vision.layers)]
        self._tower_norm = layer_norm(tower.under("post_layernorm"), width, vision.norm_eps)
        self._project = weights.linear(
            "model.connector.modality_projection.proj", config.hidden_size, width * self._group
        )

    def encode_media(self, pixels: Pixels) -> Floats:
        return np.concatenate([self._encode(tile) for tile in frame_groups(pixels, 1)])

    def _encode(self, tile: Frames) -> Floats:
        ops, patches = self._ops, self.patcher.patches(tile)
        x = ops.add(self._embed_patches(ops.tensors.from_numpy(patches)), self._places)
        for layer in self._tower:
            x = layer(x, one_segment(len(patches)))
        return kept(ops, self._project(merged(ops, self._tower_norm(x), self._group)))


def _layer(weights: Weights, vision: VisionConfig) -> VisionLayer:
    width, heads = vision.width, weights.under("self_attn")
    sizes = (width, vision.intermediate_size or 3072, width)
    return VisionLayer(
        vision,
        layer_norm(weights.under("layer_norm1"), width, vision.norm_eps),
        heads.fused(dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width, bias=True),
        heads.linear("out_proj", width, width, bias=True),
        layer_norm(weights.under("layer_norm2"), width, vision.norm_eps),
        PlainMlp(weights.under("mlp"), ("fc1", "fc2"), sizes, activation(vision, "gelu_tanh")),
    )
