"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from cleave.checkpoint.files import Section, parse
from cleave.models.layers import DecoderLayer, SelfAttention, dense_mlp, pre_norm
from cleave.models.transformer import Transformer
from cleave.models.weights import Weights


class LlamaConfig(Section):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(Transformer):
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        config, own = self.config, parse(LlamaConfig, self.config.text)
        attention = SelfAttention(config, weights, index, self.rotary, bias=own.attention_bias)
        return pre_norm(config, weights, attention, dense_mlp(config, weights, bias=own.mlp_bias))
