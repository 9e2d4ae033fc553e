"""Reads a batch file one line at a time. A line that is not a request carries its own error."""

import io
import json
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import orjson
import xxhash

from cleave.errors import InvalidRequest, RequestTooLarge, StartupError
from cleave.offline.batchfile.routes import ROUTES
from cleave.protocol import limits

MAX_LINE_CHARACTERS = 32 << 20


@dataclass(slots=True)
class Line:
    number: int  # as an editor counts
    digest: str  # of its text and its place among the requests, whatever the encoding, line ends and blank lines
    size: int
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    error: InvalidRequest | None = None


class InputFile:
    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self.name = name
        encoding = json.detect_encoding(file.peek(4)[:4])
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def count(self) -> int | None:
        """None for a pipe, which can be read only once."""
        if not self._text.seekable():
            return None
        count = sum(1 for _ in self._texts())
        self._text.seek(0)
        return count

    def lines(self) -> Generator[Line, None, None]:
        with closing(sqlite3.connect("")) as seen:  # in a temporary file, so that memory does not grow
            seen.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, line) WITHOUT ROWID")
            for place, (number, text) in enumerate(self._texts()):
                data = (text or "").encode(errors="surrogateescape")
                line = Line(number, xxhash.xxh3_64_hexdigest(data, seed=place), len(data))
                try:
                    if text is None:
                        raise RequestTooLarge(f"The line is over the limit of {MAX_LINE_CHARACTERS} characters.")
                    fields = _parse(data)
                    line.custom_id = _custom_id(fields)
                    _claim(seen, line)
                    line.url, line.body = _request(fields)
                except InvalidRequest as error:
                    line.error = error.with_traceback(None)
                yield line

    def _texts(self) -> Iterator[tuple[int, str | None]]:
        """The lines that are not blank, by number. None stands for one that is too long."""
        try:
            for number, text in enumerate(iter(self._read, ""), 1):
                if _unfinished(text):
                    while _unfinished(text):
                        text = self._read()
                    yield number, None
                elif text := text.removeprefix("\ufeff").strip():  # joined files have a BOM each
                    if (number, text) == (1, "["):
                        raise StartupError(f"{self.name} is a JSON array. A batch file has one request on each line.")
                    yield number, text
        except UnicodeError as error:
            raise StartupError(f"Cannot read {self.name}: {error}.") from None

    def _read(self) -> str:
        return self._text.readline(MAX_LINE_CHARACTERS + 1)


def _unfinished(text: str) -> bool:
    return len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n")


def _parse(data: bytes) -> dict[str, Any]:
    limits.check_json(data, "")
    try:
        data.decode()
        fields = orjson.loads(data)
    except UnicodeDecodeError:
        raise InvalidRequest("The line is not UTF-8 text. Save the file as UTF-8.") from None
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The line is not valid JSON: {error.msg}, at column {error.colno}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("The line must be a JSON object with `custom_id`, `url` and `body`.")
    return fields


def _custom_id(fields: dict[str, Any]) -> str | int:
    custom_id = fields.get("custom_id")
    if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
        raise InvalidRequest("`custom_id` is required, as a string.", param="custom_id")
    return custom_id


def _claim(seen: sqlite3.Connection, line: Line) -> None:
    key = xxhash.xxh3_128_digest(orjson.dumps(line.custom_id))
    if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line.number)).rowcount:
        (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
        raise InvalidRequest(f"`custom_id` must be unique, and line {first} has this one.", param="custom_id")


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise InvalidRequest("`method` must be POST.", param="method")
    path = "/" + str(fields.get("url")).strip().strip("/").lower()
    if (url := next((url for url in (path, f"/v1{path}") if url in ROUTES), None)) is None:
        raise InvalidRequest(f"`url` must be one of {', '.join(ROUTES)}.", param="url")
    if not isinstance(body := fields.get("body"), dict):
        raise InvalidRequest("`body` is required, as an object.", param="body")
    return url, {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
