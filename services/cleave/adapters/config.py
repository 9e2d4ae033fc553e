"""adapter_config.json: how each update is scaled, and all that Cleave cannot apply."""

import math
import re
from typing import Any

from pydantic import PositiveInt

from cleave.checkpoint.files import Section, parse
from cleave.errors import StartupError

CONFIG = "adapter_config.json"

# These bear on training alone, or on nothing without a key that is refused.
_IDLE = {
    *("auto_mapping", "inference_mode", "peft_version", "task_type", "runtime_config", "lora_dropout"),
    *("exclude_modules", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying", "megatron_core"),
    *("qalora_group_size", "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("unsloth_fixed", "peft_type", "bias", "init_lora_weights"),  # the last three are checked by their values
}
# Every other way takes the adapter's first values out of the base weights, or quantizes those.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_MEANINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that were trained beside the adapter",
    "lora_bias": "a bias in each update",
    "bias": "trained biases",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "init_lora_weights": "an adapter for base weights that its initialization changed",
}
MERGE = "Merge it into its base with peft's merge_and_unload(), and serve that model."


class LoraConfig(Section):
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}  # noqa: RUF012  # pydantic copies it
    alpha_pattern: dict[str, float] = {}  # noqa: RUF012
    target_modules: tuple[str, ...] | str = ()
    target_parameters: tuple[str, ...] | None = None
    layers_to_transform: tuple[int, ...] | int | None = None
    base_model_name_or_path: str = ""
    revision: str | None = None

    def rank(self, module: str) -> int:
        return int(_matched(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _matched(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())

    def left_out_by(self, module: str) -> str | None:
        """The key by which peft would plainly pass over this module's tensors."""
        if isinstance(self.target_modules, str) or not self.target_modules or module in self.target_modules:
            return None
        if module.rpartition(".")[2] not in {target.rpartition(".")[2] for target in self.target_modules}:
            return "target_modules"
        layers = (self.layers_to_transform,) if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if layers and not any(part.isdecimal() and int(part) in layers for part in module.split(".")):
            return "layers_to_transform"
        return None


def parse_lora_config(fields: dict[str, Any]) -> LoraConfig:
    """A key that is not known here is refused unless it is off, as newer releases of peft may mean anything by it."""
    if str(kind := fields.get("peft_type") or "LORA").upper() != "LORA":
        raise StartupError(f"{CONFIG} has the peft_type {kind!s:.40}, and only LORA is supported. {MERGE}")
    refused = [
        key for key, value in fields.items() if value and key not in _IDLE and key not in LoraConfig.model_fields
    ]
    refused += ["bias"] if fields.get("bias") not in (None, "none") else []
    refused += ["init_lora_weights"] if fields.get("init_lora_weights") not in _PLAIN_STARTS else []
    if refused:
        named = ", ".join(f"{key} ({_MEANINGS[key]})" if key in _MEANINGS else key[:60] for key in refused[:8])
        raise StartupError(f"{CONFIG} sets {named}, which Cleave cannot apply. {MERGE}")
    return parse(LoraConfig, fields, CONFIG)


def _matched(patterns: dict[str, int] | dict[str, float], module: str, default: float) -> float:
    """The value of the first pattern that matches the end of the name, from a dot on."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise StartupError(
            f"{CONFIG}: a key of rank_pattern or alpha_pattern is no regular expression: {error}."
        ) from None
