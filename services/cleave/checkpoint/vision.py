"""What config.json says of a vision encoder, in the publishers' spellings and in transformers' own."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse


class VisionConfig(Section):
    """Defaults are those of the families that read the field; None is for those that differ."""

    # Baidu's configs have both, and its encoder reads only the first.
    width: Annotated[PositiveInt, Field(validation_alias=AliasChoices("embed_dim", "hidden_size"))] = 1152
    layers: Annotated[PositiveInt, Field(validation_alias=AliasChoices("depth", "num_hidden_layers"))] = 12
    heads: Annotated[PositiveInt, Field(validation_alias=AliasChoices("num_heads", "num_attention_heads"))] = 16
    norm_eps: Annotated[PositiveFloat, Field(validation_alias=AliasChoices("layer_norm_eps", "rms_norm_eps"))] = 1e-6
    intermediate_size: PositiveInt | None = None
    mlp_ratio: PositiveFloat = 4
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"] | None = None
    patch_size: PositiveInt = 14
    image_size: PositiveInt = 224
    # A token is a square of this many patches a side.
    merge: Annotated[PositiveInt, Field(validation_alias=AliasChoices("spatial_merge_size", "scale_factor"))] = 2
    window_size: PositiveInt = 112
    fullatt_block_indexes: frozenset[int] = frozenset({7, 15, 23, 31})
    tokens_per_second: PositiveFloat = 4

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def vision_config(config: ModelConfig) -> VisionConfig:
    fields = config.raw.get("vision_config")
    if isinstance(fields, dict):
        fields = fields | {"scale_factor": config.raw.get("scale_factor")}
    return parse(VisionConfig, fields, "config.json's vision_config")
