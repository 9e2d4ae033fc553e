"""SmolLM3: Llama, without RoPE in every few layers."""

from pydantic import PositiveInt

from cleave.checkpoint.files import parse
from cleave.errors import StartupError
from cleave.models.layers import DecoderLayer, SelfAttention, dense_mlp, pre_norm
from cleave.models.llama import LlamaConfig
from cleave.models.transformer import Transformer
from cleave.models.weights import Weights


class SmolLM3Config(LlamaConfig):
    no_rope_layers: tuple[bool, ...] = ()  # despite the name, true where a layer has RoPE
    no_rope_layer_interval: PositiveInt = 4


class SmolLM3(Transformer):
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        config, own = self.config, parse(SmolLM3Config, self.config.text)
        if 0 < (listed := len(own.no_rope_layers)) < config.layers:
            raise StartupError(f"config.json: no_rope_layers has {listed} entries for {config.layers} layers.")
        rotates = own.no_rope_layers[index] if listed else (index + 1) % own.no_rope_layer_interval
        attention = SelfAttention(config, weights, index, self.rotary if rotates else None, bias=own.attention_bias)
        return pre_norm(config, weights, attention, dense_mlp(config, weights, bias=own.mlp_bias))
