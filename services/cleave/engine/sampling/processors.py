"""Users' own logits processors: their public interface, and loading them by import path."""

import inspect
import json
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.errors import CleaveError, InvalidRequest, StartupError
from cleave.ops.sampling import Rules
from cleave.v1.job_pb2 import Job

# FastDeploy's name for what is always on here.
_BUILT_IN = "ThinkingBudgetLogitsProcessor"

log = logging.getLogger(__name__)


class LogitsProcessor(ABC):
    """Changes the logits of one choice. Name a subclass in `--logits-processors`, as `module:Class`.

    After a failure a new instance observes the same tokens, and must then act as the old one would have.
    """

    def __init__(self, args: Mapping[str, Any], prompt_token_ids: Sequence[int]) -> None:
        """`args` is the request's `logits_processors_args`. Raise ValueError to refuse them."""
        self.args = args
        self.prompt_token_ids = prompt_token_ids

    @abstractmethod
    def apply(self, logits: NDArray[np.float32]) -> None:
        """Changes the next token's logits, one per token of the vocabulary, in place. Skipped for a forced token."""

    def observe(self, token_id: int) -> None:  # noqa: B027
        """Hears of every generated token in order, forced and replayed ones too."""


def load_processors(paths: Sequence[str]) -> list[type[LogitsProcessor]]:
    return [_load(path) for path in paths if path != _BUILT_IN]


def _load(path: str) -> type[LogitsProcessor]:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise StartupError(
            f"--logits-processors {path} cannot be imported ({type(error).__name__}: {error}). "
            "Give module:Class, with the module installed or on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, LogitsProcessor)) or inspect.isabstract(found):
        raise StartupError(f"--logits-processors {path} is not a subclass of cleave.LogitsProcessor with apply().")
    return found


class GuardedProcessor:
    """A user's processor whose faults fail its own request and no other."""

    def __init__(self, kind: type[LogitsProcessor], job: Job, prompt: Sequence[int]) -> None:
        self._name = kind.__name__
        with self._guard():
            try:
                self._processor = kind(json.loads(job.sampling.logits_processors_args or "{}"), prompt)
            except ValueError as error:
                raise InvalidRequest(
                    f"{self._name} refuses logits_processors_args: {error}", param="logits_processors_args"
                ) from error

    def describe(self, rules: Rules) -> None:
        rules.processors = [*rules.processors, self._apply]

    def _apply(self, logits: NDArray[np.float32]) -> None:
        with self._guard():
            # Processors written for other servers return a new row, which would be ignored without a word.
            result: object = self._processor.apply(logits)
            if result is not None and result is not logits:
                raise TypeError("apply() must change the logits in place and return nothing")

    def observe(self, token_id: int) -> None:
        with self._guard():
            self._processor.observe(token_id)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except CleaveError:
            raise
        except Exception as error:
            log.exception("The logits processor %s failed", self._name)
            raise CleaveError(f"The logits processor {self._name} failed: {type(error).__name__}: {error}") from error
