"""Reads a checkpoint's text and JSON files, and turns their faults into one-line errors."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from cleave.errors import StartupError


class Section(BaseModel):
    """The fields that we read from a JSON object. Others are ignored, and null means the default."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields) if isinstance(fields, dict) else fields


S = TypeVar("S", bound=Section)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read_text(path: Path) -> str | None:
    """None when there is no such file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def read_json_value(path: Path) -> Any:
    """None when there is no such file."""
    text = read_text(path)
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None


def read_json(path: Path) -> dict[str, Any] | None:
    """None when there is no such file."""
    value = read_json_value(path)
    if value is None or isinstance(value, dict):
        return value
    raise StartupError(f"{path} must hold a JSON object.")


def parse(section: type[S], fields: Any, source: str = "config.json") -> S:
    """`fields` as a `section`, or an error that names `source` and the first bad field."""
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise StartupError(f"{source} lacks the field {field}.") from None
        reason = fault["msg"].removeprefix("Value error, ")
        if isinstance(fault["input"], dict):
            raise StartupError(f"{source}: {field}{': ' if field else ''}{reason}.") from None
        raise StartupError(f"{source}: {field or 'the value'} cannot be {fault['input']!r:.60}. {reason}.") from None


def folder_sizes(folder: Path) -> dict[str, int]:
    """The bytes of each file at the top of `folder`, and of the configs and templates one level down."""
    try:
        paths = list(folder.iterdir())
        paths += filter(os.path.isfile, [path / name for path in paths for name in ("config.json", "tool_use.jinja")])
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    except OSError as error:
        raise StartupError(f"Cannot read {folder}: {error.strerror}.") from None
