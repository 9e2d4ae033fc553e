"""Cleave's own flags, with the values that vLLM and FastDeploy take for them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from cleave.migration.objects import GenerationOverrides, JsonSetting, MediaLimits, ProcessorKwargs
from cleave.migration.rules import Meaning, Rule, becomes, json_object, word
from cleave.settings import Settings

_ANY_NUMBER = (1 << 31) - 1
_MEDIA_ITEMS = Settings().max_media_items


def tokens(value: Any) -> Any:
    """32k is 32,000 and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmg])", str(value).strip(), re.ASCII | re.IGNORECASE)):
        return value
    return int(Decimal(found[1]) * (1024 if found[2].isupper() else 1000) ** ("kmg".index(found[2].lower()) + 1))


def _quantization(value: Any, _: Mapping[str, Any]) -> Meaning:
    if word(value) not in ("wint8", "wint4"):
        raise ValueError(f"{value} is not supported: give an unquantized checkpoint, with wint8, wint4 or neither")
    return Meaning({"quantization": word(value)})


def _block_size(value: Any, _: Mapping[str, Any]) -> Meaning:
    if word(value) in ("1", "8", "256", "512", "1024"):
        return Meaning(idle="a block has 16 to 128 tokens, and the output is the same.")
    return Meaning({"block_size": value})


def _device(value: Any) -> Any:
    return "gpu" if word(value) == "cuda" else value


def _metrics_port(value: Any, given: Mapping[str, Any]) -> Meaning:
    if word(value) == word(given.get("port", 8000)) != "0":
        return Meaning(idle="--port has /metrics too.")
    return Meaning({"metrics_port": value})


def _logits_processors(value: Any, _: Mapping[str, Any]) -> Meaning:
    """FastDeploy's own are always on."""
    own = [path for path in value if not str(path).startswith("fastdeploy.model_executor.logits_processor")]
    return Meaning({"logits_processors": own})


def _generation_config(value: Any, given: Mapping[str, Any]) -> Meaning:
    if value == given.get("model") or word(value) in ("auto", "vllm"):
        return Meaning({"generation_config": "vllm" if word(value) == "vllm" else "auto"})
    raise ValueError("no other folder is read: give its values in --override-generation-config")


def _checked(setting: str, kind: type[JsonSetting]) -> Rule:
    return becomes(setting, lambda value: kind.model_validate(json_object(value)).model_dump_json(exclude_unset=True))


def _media_limits(value: Any, given: Mapping[str, Any]) -> Meaning:
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", value):  # as older versions of vLLM have it
        value = dict(re.findall(r"(\w+)=(\d+)", value))
    limits = MediaLimits.model_validate(json_object(value))
    settings: dict[str, Any] = {"limit_mm_per_prompt": limits.model_dump_json(exclude_unset=True)}
    if "max_media_items" not in given and (total := (limits.image or 0) + (limits.video or 0)) > _MEDIA_ITEMS:
        settings["max_media_items"] = total
    return Meaning(settings)


def _logprobs_mode(value: Any, given: Mapping[str, Any]) -> Meaning:
    if word(value).endswith("_logits"):
        raise ValueError("logits are not reported: raw_logprobs and processed_logprobs are")
    return Meaning({"logprobs_mode": value})


OWN: dict[str, Rule] = {
    "max_model_len": becomes("max_model_len", lambda value: None if word(value) in ("-1", "auto") else tokens(value)),
    "max_num_batched_tokens": becomes("max_num_batched_tokens", tokens),
    "max_logprobs": becomes("max_logprobs", lambda value: _ANY_NUMBER if word(value) == "-1" else value),
    "device": becomes("device", _device),
    "quantization": _quantization,
    "block_size": _block_size,
    "metrics_port": _metrics_port,
    "logprobs_mode": _logprobs_mode,
    "logits_processors": _logits_processors,
    "generation_config": _generation_config,
    "hf_token": becomes("hf_token", lambda value: None if word(value) == "true" else value),  # that of `hf auth login`
    "override_generation_config": _checked("override_generation_config", GenerationOverrides),
    "mm_processor_kwargs": _checked("mm_processor_kwargs", ProcessorKwargs),
    "limit_mm_per_prompt": _media_limits,
}
# For these, and for all foreign flags, the text None or an empty one is no value.
OPTIONAL = {*OWN, "revision", "chat_template", "download_dir", "seed", "hf_overrides", "default_chat_template_kwargs"}
