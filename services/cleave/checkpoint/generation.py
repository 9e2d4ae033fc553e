"""The sampling defaults and end tokens that a model's publisher chose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import Section, parse, read_json
from cleave.errors import StartupError


@dataclass(frozen=True)
class GenerationDefaults:
    """None where the publisher says nothing."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    end_token_ids: tuple[int, ...]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class _Ends(Section):
    eos_token_id: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed)] = ()


class _GenerationFile(_Ends):
    temperature: NonNegativeFloat | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: PositiveFloat | None = None


def read_generation(folder: Path, config: ModelConfig) -> GenerationDefaults:
    file = parse(_GenerationFile, read_json(folder / "generation_config.json") or {}, "generation_config.json")
    ends = file.eos_token_id or parse(_Ends, config.text).eos_token_id
    if ends and max(ends) >= config.vocab_size:
        source = "generation_config.json" if file.eos_token_id else "config.json"
        raise StartupError(f"{source}: eos_token_id {max(ends)} is outside the vocabulary of {config.vocab_size}.")
    return GenerationDefaults(file.temperature, file.top_k, file.top_p, file.min_p, file.repetition_penalty, ends)
