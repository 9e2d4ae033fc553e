"""SmolLM3: Llama, with no rotation in every few layers."""

from dataclasses import replace

from pydantic import PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse
from cleave.errors import StartupError
from cleave.models import llama
from cleave.models.transformer import Design


class _Fields(Section):
    no_rope_layers: tuple[bool, ...] = ()  # despite the name, true where a layer rotates
    no_rope_layer_interval: PositiveInt = 4


def design(config: ModelConfig) -> Design:
    fields = parse(_Fields, config.text)
    layers = range(config.layers)
    rotates = fields.no_rope_layers or [(index + 1) % fields.no_rope_layer_interval != 0 for index in layers]
    if len(rotates) < config.layers:
        raise StartupError(f"config.json: no_rope_layers has {len(rotates)} entries for {config.layers} layers.")
    return replace(llama.design(config), unrotated_layers={index for index in layers if not rotates[index]})
