"""What answers a batch file's lines."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import orjson

from cleave.errors import CleaveError
from cleave.offline.batchfile.lines import Line
from cleave.protocol.replies.errors import error_reply


class Answer(NamedTuple):
    status: int
    request_id: str
    body: bytes  # JSON on one line; with any status but 200, an error in OpenAI's form

    @staticmethod
    def of_error(error: CleaveError, request_id: str = "") -> "Answer":
        return Answer(error.status, request_id, orjson.dumps(error_reply(error)))


Answering = Callable[[Line], Awaitable[Answer]]


class Backend(ABC):
    model: str  # tells this model's answers from another's
    concurrency: int  # lines at once that keep it busy

    @abstractmethod
    def load(self, answered: Collection[str]) -> None:
        """There are lines to answer. These models have answered earlier ones."""

    @abstractmethod
    def answering(self) -> AbstractAsyncContextManager[Answering]:
        """A fault of a line is its answer. Any other fault is raised, and ends the run."""
