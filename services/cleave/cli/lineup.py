"""Which models a command runs, and which of the given values are each one's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cleave.cli.config_file import Given, Values
from cleave.errors import StartupError
from cleave.settings import MODEL_SERVICES, Settings, declared

# These describe one model, so outside an entry they go to the first. Every other flag goes to all.
OF_THE_FIRST = (
    *("served_model_name", "deployment", "revision", "hf_overrides", "lora_modules"),
    *("chat_template", "reasoning_parser", "tool_call_parser", "image_token_ids"),
    *("tokenizer", "tokenizer_revision", "rope_scaling", "rope_theta"),
)


@dataclass(frozen=True)
class ModelEntry:
    settings: Settings
    shared: frozenset[str] = frozenset()  # the settings that were given to several models at once

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    def changed(self, **changes: Any) -> "ModelEntry":
        return ModelEntry(self.settings.changed(**changes), self.shared)


def of_a_model(setting: str) -> bool:
    """Whether the models of a cluster may differ in it."""
    field = Settings.model_fields.get(setting)
    return field is None or set(declared(field).roles) <= set(MODEL_SERVICES)


def line_up(common: Values, asked: Sequence[Values], listed: Sequence[Values]) -> list[tuple[Values, Values]]:
    """For each model, what it shares and what is its own.

    `asked` are the models of `--model`, and `listed` the file's. Those that are asked for are taken from the file if
    it has them, by either name.
    """
    for entry in listed:
        for setting, given in entry.items():
            if not of_a_model(setting):
                raise StartupError(f"{given.place} is the whole cluster's, so it cannot stand in an entry of `models`.")
    entries = [_listed_as(entry, listed) for at, entry in enumerate(asked) if entry not in asked[:at]]
    entries = entries or list(listed) or [{}]
    rest = {setting: given for setting, given in common.items() if setting not in OF_THE_FIRST}
    first = {setting: given for setting, given in common.items() if setting in OF_THE_FIRST}
    if len(entries) > 1 and len(_names(first)) == len(entries):
        raise StartupError(
            f"{first['served_model_name'].place} would give all these names to the first model. Write each name after "
            "its own --model, or in its entry of `models`."
        )
    later = [entry["model"] for entry in listed[1:]]
    return [(rest, entry if at or entry.get("model") in later else first | entry) for at, entry in enumerate(entries)]


def check_names(entries: Sequence[ModelEntry]) -> None:
    names: set[str] = set()
    for entry in entries:
        if twice := names.intersection(entry.settings.model_names):
            raise StartupError(f"Two models are called {min(twice)}. Give each a served-model-name of its own.")
        names.update(entry.settings.model_names)


def _listed_as(asked: Values, listed: Sequence[Values]) -> Values:
    name = asked["model"].value
    found = [entry for entry in listed if name in _names(entry)]
    found = found or [entry for entry in listed if entry["model"].value == name]
    return found[0] | asked | {"model": found[0]["model"]} if found else asked


def _names(values: Values) -> list[str]:
    names = values.get("served_model_name", Given([], "")).value
    return names if isinstance(names, list) else [names]
