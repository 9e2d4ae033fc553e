"""Which of a model's files Cleave reads beside the weights. A repository's code is never among them."""

import re
from collections.abc import Collection

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.shards import INDEX, SINGLE

_ALWAYS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "modules.json",
)
_TOKENIZERS = ("tokenizer.json", "tokenizer.model")  # the first that is there is used
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json")
_VISION = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "Roboto-Regular.ttf")
_CROSS_ENCODER = "config_sentence_transformers.json"
_EMBEDDER = re.compile(r"sentence_bert_config\.json|[^/]*(Pooling|LogitScore)[^/]*/config\.json", re.IGNORECASE)


def is_known(name: str) -> bool:
    return name in (*_ALWAYS, *_TOKENIZERS, *_TEMPLATES, *_VISION, INDEX, _CROSS_ENCODER, "sentence_bert_config.json")


def tokenizer_file(names: Collection[str]) -> str | None:
    return next((name for name in _TOKENIZERS if name in names), None)


def small_files(names: Collection[str], config: ModelConfig, *, templates: bool) -> list[str]:
    """Those of `names` that are read. `templates` is false where the user gives a chat template."""
    used = {*_ALWAYS, tokenizer_file(names)}
    if SINGLE not in names:
        used.add(INDEX)
    if templates:
        used.update(_TEMPLATES[:2] if _TEMPLATES[0] in names else _TEMPLATES[2:])
    if config.classifies:
        used.add(_CROSS_ENCODER)
    if config.vision:
        used.update(_VISION)
    if "modules.json" in names:
        used.update(name for name in names if _EMBEDDER.fullmatch(name))
    return sorted(name for name in names if name in used)
