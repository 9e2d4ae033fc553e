"""Flags and CLEAVE_* variables, made from the settings' declarations."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from cleave.errors import StartupError
from cleave.settings import GPU_DEFAULTS, Settings, declared

_JSON_LIST = re.compile(r'\s*\[\s*["\]]')


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "CLEAVE_" + setting.upper()


def choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in choices(part))


def shown_default(setting: str, field: FieldInfo) -> str:
    if setting in GPU_DEFAULTS:
        return f"{field.default}; on a GPU {GPU_DEFAULTS[setting]}"
    if isinstance(field.default, ByteSize):
        return field.default.human_readable().replace(".0", "")
    return "" if field.default in (None, "", ()) or field.default is False else str(field.default).lower()


class SettingsCommand(click.Command):
    """Takes the settings that `role` reads and those named in `shared`, or all of them for None."""

    def __init__(
        self,
        name: str,
        role: str | None,
        text: str,
        run: Callable[..., None],
        *,
        model: type[Settings] = Settings,
        shared: tuple[str, ...] = (),
    ) -> None:
        self._model = model
        self._fields = {
            setting: field
            for setting, field in model.model_fields.items()
            if role is None or role in declared(field).roles or setting in shared
        }
        self._run = run
        options: list[click.Parameter] = [_option(setting, field) for setting, field in self._fields.items()]
        super().__init__(name, params=options, help=text, callback=self._call)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in vLLM: the model may come first without its flag, a list may follow one flag, and _ stands for -."""
        spelled = ["--model"] if args and not args[0].startswith("-") else []
        lists = {flag_name(setting) for setting, field in self._fields.items() if field.default == ()}
        last_flag = ""
        for word in args:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                last_flag = word = name.replace("_", "-") + equals + value
            elif last_flag in lists and spelled[-1] != last_flag and not word.startswith("-"):
                spelled.append(last_flag)
            spelled.append(word)
        return super().parse_args(ctx, spelled)

    def _call(self, **values: Any) -> None:
        given = {}
        for setting, field in self._fields.items():
            value = values.pop(setting)
            if value in (None, ()) and (text := os.environ.get(variable_name(setting), "").strip()):
                value = _split(text) if field.default == () else text
            if value and field.default == ():
                value = tuple(item for word in value for item in _items(setting, word))
            if setting == "gpu_ids" and value:  # also as CUDA_VISIBLE_DEVICES has them; an empty list is not "any"
                value = re.findall(r"[^,\s]+", ",".join(value)) or value
            if value not in (None, ()):
                spellings = {str(choice): choice for choice in choices(field.annotation)}
                given[setting] = spellings.get(str(value).lower(), value)
        try:
            settings = self._model.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise _refusal(str(first["loc"][0]), first["msg"].removeprefix("Value error, ")) from None
        try:
            self._run(settings, **values)
        except StartupError as error:
            raise click.ClickException(error.message) from None


def _split(text: str) -> list[str]:
    return [text] if _JSON_LIST.match(text) else re.findall(r"[^,\s]+", text)


def _items(setting: str, word: str) -> list[str]:
    """One value, or as in vLLM a JSON list of them."""
    try:
        items = json.loads(word) if _JSON_LIST.match(word) else [word]
    except ValueError as error:
        raise _refusal(setting, f"this is not a JSON list: {error}") from None
    return list(map(str, items))


def _refusal(setting: str, reason: str) -> click.ClickException:
    return click.ClickException(f"{flag_name(setting)} ({variable_name(setting)}): {reason}.")


def _option(setting: str, field: FieldInfo) -> click.Option:
    flag, text = flag_name(setting), declared(field).help
    if default := shown_default(setting, field):
        text += f" Default: {default}."
    if field.annotation is bool:
        return click.Option(
            [f"{flag}/--no-{flag[2:]}" if field.default else flag], is_flag=True, default=None, help=text
        )
    return click.Option([flag], multiple=field.default == (), metavar=_metavar(field.annotation), help=text)


def _metavar(annotation: Any) -> str:
    if options := choices(annotation):
        return "|".join(map(str, options))
    names = {int: "N", float: "NUMBER", ByteSize: "SIZE", Path: "PATH", str: "TEXT"}
    return names.get(annotation) or _metavar(get_args(annotation)[0])
