"""How a model makes embeddings, from the files that sentence-transformers saves with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse, read_json, read_json_value
from cleave.errors import StartupError
from cleave.v1.inference_pb2 import Pooling

_METHODS = {
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "max": Pooling.MAX,
    "max_tokens": Pooling.MAX,
    "lasttoken": Pooling.LAST,
}


@dataclass(frozen=True)
class EmbeddingDefaults:
    pooling: Pooling
    max_tokens: int | None = None  # the length that the model was trained to embed
    lowercase: bool = False  # texts are lowered before the tokenizer sees them


class _Module(Section):
    type: str
    path: str = ""


class _SentencePipeline(Section):
    modules: tuple[_Module, ...]


class _Input(Section):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class _TokenizerLimit(Section):
    model_max_length: float | None = None  # 1e30 where there is none


class _Modes(Section):
    pooling_mode: str | tuple[str, ...] = ()


def read_modules(folder: Path) -> dict[str, str] | None:
    """The folder of each module that modules.json lists, by its class."""
    if (listed := read_json_value(folder / "modules.json")) is None:
        return None
    modules = parse(_SentencePipeline, {"modules": listed}, "modules.json").modules
    return {module.type.rpartition(".")[2]: module.path for module in modules}


def module_config(folder: Path, name: str) -> dict[str, Any]:
    if (fields := read_json(folder / name)) is None:
        raise StartupError(f"{folder / name} is missing, and modules.json lists it.")
    return fields


def plain_embedding(config: ModelConfig) -> EmbeddingDefaults:
    """The one row that has seen a whole text."""
    return EmbeddingDefaults(Pooling(method=Pooling.LAST if config.causal else Pooling.CLS, normalize=True))


def read_embedding(folder: Path, config: ModelConfig) -> EmbeddingDefaults:
    if (paths := read_modules(folder)) is None:
        return plain_embedding(config)
    if unknown := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise StartupError(f"modules.json: the module {min(unknown)!r} is not supported.")
    if "Pooling" not in paths:
        raise StartupError("modules.json lists no Pooling module.")
    name = f"{paths['Pooling']}/config.json"
    fields = module_config(folder, name)
    text = parse(_Input, read_json(folder / "sentence_bert_config.json") or {}, "sentence_bert_config.json")
    # Newer releases of sentence-transformers keep the length with the tokenizer.
    tokenizer = parse(_TokenizerLimit, read_json(folder / "tokenizer_config.json") or {}, "tokenizer_config.json")
    return EmbeddingDefaults(
        Pooling(method=_method(fields, name), normalize="Normalize" in paths),
        max_tokens=text.max_seq_length or int(tokenizer.model_max_length or 0) or None,
        lowercase=text.do_lower_case,
    )


def _method(fields: dict[str, Any], source: str) -> Pooling.Method.ValueType:
    named = parse(_Modes, fields, source).pooling_mode
    switched = [name.removeprefix("pooling_mode_") for name, on in fields.items() if on and "pooling_mode_" in name]
    modes = [named] if isinstance(named, str) else list(named) or switched
    if len(modes) != 1 or modes[0] not in _METHODS:
        raise StartupError(
            f"{source}: the pooling modes {modes} are not supported. Choose one of mean, cls, max, lasttoken."
        )
    return _METHODS[modes[0]]
