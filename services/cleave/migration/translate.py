"""Turns flags or keywords, of Cleave, vLLM or FastDeploy, into settings."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from cleave.errors import StartupError
from cleave.migration.flags import FOREIGN
from cleave.migration.rules import Meaning, json_object, word
from cleave.migration.values import OPTIONAL, OWN
from cleave.settings import Settings


@dataclass
class Translation:
    """By the names that were given."""

    settings: Settings = field(default_factory=Settings)
    notes: dict[str, str] = field(default_factory=dict)  # why each has no effect
    faults: dict[str, str] = field(default_factory=dict)  # why each is refused


def choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in choices(part))


def translate(given: Mapping[str, Any], read: Collection[str], model: type[Settings] = Settings) -> Translation:
    """`read` are the settings that have an effect on the caller. The settings are of use only if there is no fault."""
    result, fields = Translation(), model.model_fields
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    # Cleave's own come last, and win over those that stand for them.
    for name, value in sorted(given.items(), key=lambda pair: pair[0] in fields):
        try:
            meaning = _meaning(name, value, given, model)
            for setting, own in meaning.settings.items():
                if isinstance(values.get(setting), dict):
                    own = values[setting] | json_object(own)
                spellings = {str(choice): choice for choice in choices(fields[setting].annotation)}
                values[setting], origins[setting] = spellings.get(str(own).lower(), own), name
        except ValidationError as error:
            result.faults[name] = "; ".join(_reason(each, each["loc"]) for each in error.errors())
        except (ValueError, TypeError) as error:
            result.faults[name] = str(error)
        else:
            if meaning.idle:
                result.notes[name] = meaning.idle
            elif name not in fields and meaning.settings and not any(own in read for own in meaning.settings):
                result.notes[name] = "it concerns a part of a cluster that does not run here."
    try:
        result.settings = model.model_validate(values)
    except ValidationError as invalid:
        for each in invalid.errors():
            result.faults.setdefault(origins[str(each["loc"][0])] if each["loc"] else "model", _reason(each, ()))
    result.faults = {name: result.faults[name] for name in given if name in result.faults}
    return result


def refuse(faults: Iterable[tuple[str, str]]) -> None:
    """Raises one error for all these places and reasons, if there are any."""
    lines = list(dict.fromkeys(f"{place}: {reason}{'' if reason[-1] in '.?' else '.'}" for place, reason in faults))
    if len(lines) > 1:
        raise StartupError("\n  ".join([f"{len(lines)} settings cannot be used:", *lines]))
    if lines:
        raise StartupError(lines[0])


def _meaning(name: str, value: Any, given: Mapping[str, Any], model: type[Settings]) -> Meaning:
    own = model.model_fields.get(name)
    if own is None and name not in FOREIGN:
        near = get_close_matches(name, [*model.model_fields, *FOREIGN], 1, 0.7)
        raise ValueError("there is no such setting" + (f". Did you mean {near[0]}?" if near else ""))
    if value is None or (word(value) in ("", "none") and (own is None or name in OPTIONAL)):
        return Meaning()
    if own is None:
        return FOREIGN[name].rule(value, given)
    if own.default == () and isinstance(value, str):
        value = [value]
    if value == "" and name.endswith("_parser"):
        return Meaning()
    return OWN[name](value, given) if name in OWN else Meaning({name: value})


def _reason(error: Mapping[str, Any], keys: tuple[Any, ...]) -> str:
    reason = "not supported" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, keys))}: {reason}" if keys else str(reason)
