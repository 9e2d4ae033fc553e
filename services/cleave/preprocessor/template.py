"""Finds the model's chat templates, and runs them in sandboxed Jinja as transformers does."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cleave.checkpoint import files
from cleave.checkpoint.source import Checkpoint
from cleave.errors import ContextLengthExceeded, InvalidRequest, StartupError
from cleave.preprocessor import loops
from cleave.settings import Settings

_JINJA_TAG = re.compile(r"\{[{%]")


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only renders them."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's verdict on an attribute goes by its name and its owner's type, and takes most of a rendering's time."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_JINJA = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_JINJA.filters.update(loops.FILTERS, tojson=_to_json)
_JINJA.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], origin: str = "the chat template") -> None:
        self.source = source
        self._given = {"tools": None, "documents": None, **named_tokens}
        self.reserved = frozenset({"messages", "tools", *named_tokens, *_JINJA.globals})
        try:
            tree = loops.with_short_loops(_JINJA.parse(source))
            tree.set_environment(_JINJA)
            self._template = _JINJA.from_string(tree)
            self.variables = frozenset(meta.find_undeclared_variables(_JINJA.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"Line {error.lineno} of {origin} is not valid Jinja: {error.message}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._given, **variables, loops.STATE: loops.LoopState()})
        except ContextLengthExceeded:
            raise
        except Exception as error:  # a template is a program, and unforeseen messages can make it fail in any way
            raise InvalidRequest(f"The chat template rejects these messages: {error}", param="messages") from None

    def mentions(self, word: str) -> bool:
        """Whether the word is one of the template's string literals."""
        return f'"{word}"' in self.source or f"'{word}'" in self.source


def load_templates(
    settings: Settings, checkpoint: Checkpoint, named_tokens: Mapping[str, str]
) -> dict[str, ChatTemplate]:
    """By name: "default", and "tool_use" where the model has another for requests with tools."""
    if settings.chat_template is not None:
        sources, origin = _given_sources(settings.chat_template), "--chat-template"
    else:
        sources, origin = _published_sources(checkpoint), "the model's chat template"
    used = (name for name in ("default", "tool_use") if sources.get(name))
    return {name: ChatTemplate(sources[name], named_tokens, origin) for name in used}


def _published_sources(checkpoint: Checkpoint) -> dict[str, str]:
    if default := checkpoint.read_text("chat_template.jinja"):
        return {"default": default, "tool_use": checkpoint.read_text("additional_chat_templates/tool_use.jinja") or ""}
    for name in ("chat_template.json", "tokenizer_config.json"):
        if sources := _listed_sources(checkpoint.read_json(name), name):
            return sources
    return {}


def _listed_sources(fields: Mapping[str, Any] | None, origin: str) -> dict[str, str]:
    listed = (fields or {}).get("chat_template") or []
    sources = {}
    for entry in listed if isinstance(listed, list) else [{"name": "default", "template": listed}]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise StartupError(f"{origin}: chat_template must be a template, or a list of names and templates.")
    return sources


def _given_sources(given: str) -> dict[str, str]:
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path):
        if not _JINJA_TAG.search(given):
            raise StartupError(f"--chat-template {given!r} is neither a file nor a Jinja template.")
        return {"default": _without_margins(given.removeprefix("\ufeff"))}
    if path.suffix.lower() == ".json":
        sources = _listed_sources(files.read_json(path), given)
    else:
        sources = {"default": _without_margins(files.read_text(path) or "")}
    if not _JINJA_TAG.search(sources.get("default", "")):
        raise StartupError(f"--chat-template: {given} holds no Jinja template.")
    return sources


def _without_margins(source: str) -> str:
    """Blank lines that an editor left around a template would otherwise become part of every prompt."""
    source = re.sub(r"\A\s*[\r\n]", "", source)
    return source.rstrip() if source.rstrip().endswith(("%}", "#}")) else source
