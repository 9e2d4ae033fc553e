"""Replays and prompts' reports, made a little at a time so that other requests' tokens pass in between."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from cleave.postprocessor.stream import ReplyStream
from cleave.v1.decode_pb2 import Output


class Reader(Protocol):
    request_id: str
    reply: ReplyStream

    def take(self, output: Output) -> None:
        """Feeds the output to `reply`, which has caught up."""

    def crash(self, error: Exception) -> None:
        """Catching up has failed."""


class Backlog:
    """Requests take turns. One request's choices go one after another, so that its reports end one at a time."""

    def __init__(self) -> None:
        self._outputs: dict[Reader, deque[Output]] = {}
        self._work: dict[str, deque[Iterator[None]]] = {}  # by request, in the order of their turns

    def __bool__(self) -> bool:
        return bool(self._work)

    def add(self, reader: Reader, output: Output) -> None:
        """Gives the reader its output: at once, unless its reply is behind."""
        if reader in self._outputs:
            self._outputs[reader].append(output)
        elif reader.reply.behind:
            self._outputs[reader] = deque([output])
            self._work.setdefault(reader.request_id, deque()).append(self._catch_up(reader, output))
        else:
            reader.take(output)

    def drop(self, reader: Reader) -> None:
        """The reader takes nothing more."""
        self._outputs.pop(reader, None)

    def work(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._work and time.monotonic() < deadline:
            queue = self._work.pop(request_id := next(iter(self._work)))
            try:
                next(queue[0])
            except StopIteration:
                queue.popleft()
            if queue:
                self._work[request_id] = queue

    def _catch_up(self, reader: Reader, first: Output) -> Iterator[None]:
        try:
            for _ in reader.reply.catch_up(first):
                yield
                if reader not in self._outputs:
                    return
            while outputs := self._outputs.get(reader):
                reader.take(outputs.popleft())
                yield
        except Exception as error:
            reader.crash(error)
        self.drop(reader)
