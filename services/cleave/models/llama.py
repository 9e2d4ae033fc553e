"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.models.transformer import Design


class _Fields(Section):
    attention_bias: bool = False
    mlp_bias: bool = False


def design(config: ModelConfig) -> Design:
    fields = parse(_Fields, config.text)
    return Design(qkv_bias=fields.attention_bias, out_bias=fields.attention_bias, mlp_bias=fields.mlp_bias)
