"""Reads the YAML file of `--config`. A value stays the text that was written, so it means what it would as a flag."""

import os
from dataclasses import dataclass
from typing import Any

import yaml

from cleave.errors import StartupError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000  # with every alias written out
_MOST_DEPTH = 32
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Given:
    value: Any
    place: str  # how an error names it


Values = dict[str, Given]  # by the setting's name


def read_config(path: str) -> tuple[Values, list[Values]]:
    """The file's own keys, and the entries of its `models`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise StartupError(f"--config: cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise StartupError(f"--config: {path} is larger than 1 MiB.")
    try:
        return _ConfigReader(path, content).read()
    except yaml.MarkedYAMLError as error:
        raise StartupError(_explained(path, error)) from None
    except yaml.reader.ReaderError as error:
        raise StartupError(f"{path} is not UTF-8 text: {error.reason} at position {error.position}.") from None
    except RecursionError:
        raise StartupError(f"{path} is nested too deeply.") from None


class _ConfigReader:
    def __init__(self, path: str, content: bytes) -> None:
        self._path = path
        self._loader = yaml.SafeLoader(content)
        self._values = 0

    def read(self) -> tuple[Values, list[Values]]:
        root = self._loader.get_single_node()
        if root is None or root.tag == _NULL:
            return {}, []
        self._measure(root, 0)
        pairs = self._pairs(root)
        if "models" not in pairs:
            return self._given(pairs), []
        key, models = pairs.pop("models")
        if not isinstance(models, yaml.SequenceNode) or not models.value:
            raise self._fault(key, "`models` must be a list, with a line `- model: NAME` for each")
        if "model" in pairs:
            raise self._fault(pairs["model"][0], "`model` cannot stand beside `models`: make it an entry of that list")
        return self._given(pairs), [self._entry(node) for node in models.value]

    def _entry(self, node: yaml.Node) -> Values:
        entry = self._given({"model": (node, node)} if isinstance(node, yaml.ScalarNode) else self._pairs(node))
        if "model" not in entry or not isinstance(entry["model"].value, str):
            raise self._fault(node, "each entry of `models` needs one `model`")
        return entry

    def _measure(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if self._values > _MOST_VALUES or depth > _MOST_DEPTH:
            raise self._fault(node, f"the file has more than {_MOST_VALUES:,} values or {_MOST_DEPTH} levels")
        if isinstance(node, yaml.CollectionNode):
            for item in node.value:
                for part in item if isinstance(item, tuple) else [item]:
                    self._measure(part, depth + 1)

    def _pairs(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node, "expected lines of `flag: value`, with a space after the colon")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._pairs(other) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, "a key must be a flag's name")
            name = key.value.strip().lstrip("-").replace("-", "_").lower()
            if name in pairs and self._value(pairs[name][1]) != self._value(value):
                raise self._fault(key, f"`{key.value}` is given twice, also on line {_line(pairs[name][0])}")
            pairs[name] = key, value
        return merged | pairs

    def _given(self, pairs: dict[str, tuple[yaml.Node, yaml.Node]]) -> Values:
        return {
            name: Given(self._value(value), f"`{name if key is value else key.value}` ({self._place(key)})")
            for name, (key, value) in pairs.items()
            if value.tag != _NULL
        }

    def _value(self, node: yaml.Node) -> Any:
        """YAML would make a number of the revision 1.10, and false of the name `no`. Only a mapping has its types."""
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return node.value
        self._pairs(node)
        try:
            return self._loader.construct_object(node, deep=True)
        except ValueError as error:  # a date that there is not
            raise self._fault(node, str(error)) from None

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {_line(node)}"

    def _fault(self, node: yaml.Node, reason: str) -> StartupError:
        return StartupError(f"{self._place(node)}: {reason}.")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _explained(path: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    assert mark is not None
    if mark.buffer and mark.buffer[mark.pointer : mark.pointer + 1] == "\t":
        return f"{path}, line {mark.line + 1}: YAML allows no tab here. Use spaces."
    began = f"{error.context} on line {error.context_mark.line + 1}, " if error.context_mark else ""
    return f"{path}, line {mark.line + 1}: not valid YAML: {began}{error.problem}."
