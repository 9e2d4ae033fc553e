"""What config.json says of a vision encoder, in the publishers' spellings and in transformers' own."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse


class VisionConfig(Section):
    """Defaults are those of the families that read the field."""

    width: Annotated[PositiveInt, Field(validation_alias=AliasChoices("embed_dim", "hidden_size"))]
    layers: Annotated[PositiveInt, Field(validation_alias=AliasChoices("depth", "num_hidden_layers"))]
    heads: Annotated[PositiveInt, Field(validation_alias=AliasChoices("num_heads", "num_attention_heads"))]
    norm_eps: Annotated[PositiveFloat, Field(validation_alias=AliasChoices("layer_norm_eps", "rms_norm_eps"))] = 1e-6
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"] | None = None
    patch_size: PositiveInt = 14
    image_size: PositiveInt = 224
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: Literal[1, 2] = 2
    window_size: PositiveInt = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: PositiveFloat = 4


def vision_config(config: ModelConfig) -> VisionConfig:
    return parse(VisionConfig, config.raw.get("vision_config", {}), "config.json's vision_config")
