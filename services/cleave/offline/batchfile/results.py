"""The output file, which is also the record of progress: its nth line answers the nth request.

A result's id is made of its request's digest and its model's. So a file shows by itself whether it is this batch's.
"""

import codecs
import fcntl
import os
import stat
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import orjson
import xxhash

from cleave.errors import StartupError
from cleave.offline.batchfile.backend import Answer
from cleave.offline.batchfile.lines import Line

_ID = "batch_req_"
_ADVICE = "Choose another output file, or pass --overwrite to start again."


class OutputFile:
    def __init__(self, file: BinaryIO, name: str, model: str) -> None:
        """`file` is open for appending. It can be resumed if it is a regular file that is open for reading too."""
        self.name = name
        self.written = self.failed = 0  # lines, those of earlier runs included
        self.models: set[str] = set()  # as named by the lines that earlier runs have answered without an error
        self._file = file
        self._model = xxhash.xxh32_hexdigest(model.encode(errors="replace"))
        self.lasting = file.readable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        self._kept = 0  # bytes
        self._ended = True  # whether those end in a line end
        if self.lasting:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another run is writing to {name}.") from None

    def resume(self, lines: Iterator[Line], source: str) -> Iterator[Line]:
        """Checks the results that are there against `lines`, and gives those that have none. Changes nothing."""
        if not self.lasting:
            return lines
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if text := data.removeprefix(codecs.BOM_UTF8).strip().rstrip(b"\0"):  # a power cut can leave zeros
                line = next(lines, None)
                try:
                    result = orjson.loads(text)
                except orjson.JSONDecodeError:
                    if line and self._begins(text, line) and not self._file.read(4096).strip():
                        return chain([line], lines)  # a kill cut this last one short
                    result = None
                self._check(result, number, line, source)
                self.written += 1
                self.failed += result.get("error") is not None
                if line and result.get("error") is None:
                    self.models.add(str(line.body.get("model")))
                self._kept, self._ended = self._file.tell(), data.endswith(b"\n")
                if data.endswith(b"\0"):
                    self._kept -= len(data) - len(data.rstrip(b"\0"))
        return lines

    def begin(self) -> None:
        """Drops all that `resume` has not accepted."""
        if self.lasting:
            self._file.truncate(self._kept)
            self._file.write(b"" if self._ended else b"\n")

    def render(self, line: Line, answer: Answer) -> bytes:
        error = None
        if answer.status != 200:
            fault = orjson.loads(answer.body)["error"]
            error = {name: fault.get(name) for name in ("code", "message", "param")} | {"line": line.number}
        response = {"status_code": answer.status, "request_id": answer.request_id, "body": orjson.Fragment(answer.body)}
        result = {"id": self._id(line), "custom_id": line.custom_id, "response": response, "error": error}
        return orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)

    def write(self, result: bytes) -> None:
        self._file.write(result)
        self.written += 1
        self.failed += not result.endswith(b'"error":null}\n')

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        self._file.flush()
        if self.lasting:
            os.fsync(self._file.fileno())

    def _id(self, line: Line) -> str:
        return f"{_ID}{line.digest}_{self._model}"

    def _begins(self, text: bytes, line: Line) -> bool:
        opening = b'{"id":"%s"' % self._id(line).encode()
        return opening.startswith(text[: len(opening)])

    def _check(self, result: object, number: int, line: Line | None, source: str) -> None:
        found = str(result.get("id")) if isinstance(result, dict) else ""
        if line is not None and found == self._id(line):
            return
        if not found.startswith(_ID):
            cause = "is not a result of this batch"
        elif line is None:
            cause = f"answers no request: {source} ends before it"
        elif found.startswith(f"{_ID}{line.digest}_"):
            cause = "was answered by another model or other adapters, or with the other of --model and --url"
        else:
            cause = (
                f"does not answer line {line.number} of {source}: one of the files has changed, or is another batch's"
            )
        raise StartupError(f"Line {number} of {self.name} {cause}. {_ADVICE}")
