"""Flags, CLEAVE_* variables and the keys of `--config`, made from the settings' declarations."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from cleave.cli.arguments import Argument, flag_name, read_command_line
from cleave.cli.config_file import Given, Values, read_config
from cleave.cli.lineup import ModelEntry, check_names, line_up, of_a_model
from cleave.cli.logs import start_logging
from cleave.errors import StartupError
from cleave.migration.flags import FOREIGN
from cleave.migration.rules import Arity
from cleave.migration.translate import choices, refuse, translate
from cleave.settings import GPU_DEFAULTS, Settings, declared

log = logging.getLogger(__name__)

_JSON_LIST = re.compile(r'\s*\[\s*["{\]]')
_CONFIG_HELP = "A YAML file with any of these flags as keys, and with `models`, a list of entries that have their own."


def variable_name(setting: str) -> str:
    return "CLEAVE_" + setting.upper()


def shown_default(setting: str, field: FieldInfo) -> str:
    if setting in GPU_DEFAULTS:
        return f"{field.default}; on a GPU {GPU_DEFAULTS[setting]}"
    if isinstance(field.default, ByteSize):
        return field.default.human_readable().replace(".0", "")
    return "" if field.default in (None, "", ()) or field.default is False else str(field.default).lower()


class SettingsCommand(click.Command):
    """Takes the settings that `role` reads and those named in `shared`, or all of them for None.

    `run` gets the settings, or with `several` a `ModelEntry` for each model.
    """

    def __init__(
        self,
        name: str,
        role: str | None,
        text: str,
        run: Callable[..., None],
        *,
        model: type[Settings] = Settings,
        shared: tuple[str, ...] = (),
        several: bool = False,
    ) -> None:
        self._model = model
        self._fields = {
            setting: field
            for setting, field in model.model_fields.items()
            if role is None or role in declared(field).roles or setting in shared
        }
        self._arities = {name: flag.arity for name, flag in FOREIGN.items()}
        self._arities |= {setting: _arity(field) for setting, field in model.model_fields.items()}
        self._run = run
        self._several = several
        config = click.Option(["--config"], metavar="FILE", envvar=variable_name("config"), help=_CONFIG_HELP)
        options = [_option(setting, field) for setting, field in self._fields.items()]
        super().__init__(name, params=[config, *options], help=text, callback=self._call)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click shows the settings in its help, and reads only the other flags."""
        others = {
            flag: 0 if option.is_flag else option.nargs
            for option in self.get_params(ctx)
            if isinstance(option, click.Option) and option.expose_value | option.is_eager
            for flag in (*option.opts, *option.secondary_opts)
        }
        try:
            line = read_command_line(args, self._arities | {"model": "many"}, others)
        except StartupError as error:
            raise click.UsageError(error.message, ctx) from None
        for argument in line.arguments:
            if argument.name in self._model.model_fields.keys() - self._fields.keys():
                raise click.NoSuchOption(flag_name(argument.name), ctx=ctx)
        ctx.params["arguments"] = line.arguments
        return super().parse_args(ctx, line.rest)

    def _call(self, arguments: list[Argument], config: str | None, **others: Any) -> None:
        try:
            entries = self._entries(arguments, config)
            self._run(entries if self._several else self._only(entries), **others)
        except StartupError as error:
            raise click.ClickException(error.message) from None

    def _only(self, entries: list[ModelEntry]) -> Settings:
        if len(entries) > 1 and "model" in self._fields:
            names = ", ".join(entry.name for entry in entries)
            raise StartupError(f"`cleave {self.name}` runs one model. Choose it with one --model: {names}.")
        return entries[0].settings

    def _entries(self, arguments: list[Argument], config: str | None) -> list[ModelEntry]:
        """A flag wins over its variable, and that over the file's key. What is one model's own wins over them all."""
        in_file, listed = read_config(config) if config else ({}, [])
        flags, asked = self._flags(arguments)
        common = in_file | self._variables() | flags
        if (model := common.pop("model", None)) and not asked:
            names = model.value if isinstance(model.value, list) else [model.value]
            asked = [{"model": Given(name, model.place)} for name in names]
        lineup = line_up(common, asked, listed)
        entries = [
            ModelEntry(settings, frozenset(shared.keys() - own if lineup[1:] else ()))
            for settings, (shared, own) in zip(self._settings([a | b for a, b in lineup]), lineup, strict=True)
        ]
        check_names(entries)
        if listed:  # so a service that is started by hand from the same file joins the right model
            entries = [entry.changed(deployment=entry.settings.deployment_name) for entry in entries]
        if "default_model" in self._fields and (listed or self._several):
            entries[0] = entries[0].changed(default_model=entries[0].settings.default_model or entries[0].name)
        return entries

    def _settings(self, models: Sequence[Values]) -> list[Settings]:
        """Refuses all that is wrong at once. A file may have other services' keys too, so that one serves them all."""
        results = [
            translate(
                {name: _listed(name, each, self._arities.get(name, "one")) for name, each in given.items()},
                self._fields,
                self._model,
            )
            for given in models
        ]
        pairs = list(zip(models, results, strict=True))
        refuse((given[name].place, reason) for given, result in pairs for name, reason in result.faults.items())
        notes = {(given[name].place, note): None for given, result in pairs for name, note in result.notes.items()}
        for place, note in notes:
            start_logging(self.name or "", results[0].settings)
            log.warning("%s is accepted but has no effect: %s", place, note)
        return [result.settings for result in results]

    def _flags(self, arguments: list[Argument]) -> tuple[Values, list[Values]]:
        """A model's flag that is repeated after another `--model` is the own flag of each that it follows."""
        groups: defaultdict[str, defaultdict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for argument in arguments:
            groups[argument.name][argument.follows if of_a_model(argument.name) else 0].append(argument.value)
        asked = [{"model": Given(name, self._place("model"))} for (name,) in groups.pop("model", {}).values()]
        common: Values = {}
        for name, group in groups.items():
            for at, values in group.items():
                value = values if self._arities.get(name) == "many" else _last(values)
                (asked[at] if len(group) > 1 else common)[name] = Given(value, self._place(name))
        return common, asked

    def _variables(self) -> Values:
        return {
            setting: Given(_split(text) if field.default == () else text, self._place(setting))
            for setting, field in self._fields.items()
            if (text := os.environ.get(variable_name(setting), "").strip())
        }

    def _place(self, name: str) -> str:
        return flag_name(name) + (f" ({variable_name(name)})" if name in self._model.model_fields else "")


def _arity(field: FieldInfo) -> Arity:
    return "switch" if field.annotation is bool else "many" if field.default == () else "one"


def _last(values: Sequence[Any]) -> Any:
    """The parts of a JSON value that were given with dots add up."""
    if all(isinstance(value, dict) for value in values):
        keys = {key: None for value in values for key in value}
        return {key: _last([value[key] for value in values if key in value]) for key in keys}
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    return values[-1]


def _listed(name: str, given: Given, arity: Arity) -> Any:
    if arity != "many":
        return given.value
    words = given.value if isinstance(given.value, list) else [given.value]
    items = [item for word in words for item in _items(word, given.place)]
    if name in ("gpu_ids", "device_ids"):  # also as CUDA_VISIBLE_DEVICES has them; an empty list is not "any"
        return re.findall(r"[^,\s]+", ",".join(items)) or items
    return items


def _split(text: str) -> list[str]:
    return [text] if _JSON_LIST.match(text) or text.startswith("{") else re.findall(r"[^,\s]+", text)


def _items(word: Any, place: str) -> list[str]:
    """One value, or as in vLLM a JSON list of them."""
    try:
        items = json.loads(word) if isinstance(word, str) and _JSON_LIST.match(word) else [word]
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{place}: this is not a JSON list: {error}.") from None
    return [item if isinstance(item, str) else json.dumps(item, default=str) for item in items]


def _option(setting: str, field: FieldInfo) -> click.Option:
    flag, text = flag_name(setting), declared(field).help
    if default := shown_default(setting, field):
        text += f" Default: {default}."
    if field.annotation is bool:
        flags = [f"{flag}/--no-{flag[2:]}" if field.default else flag]
        return click.Option(flags, is_flag=True, default=None, expose_value=False, help=text)
    return click.Option([flag], metavar=_metavar(field.annotation), expose_value=False, help=text)


def _metavar(annotation: Any) -> str:
    if options := choices(annotation):
        return "|".join(map(str, options))
    names = {int: "N", float: "NUMBER", ByteSize: "SIZE", Path: "PATH", str: "TEXT"}
    return names.get(annotation) or _metavar(get_args(annotation)[0])
