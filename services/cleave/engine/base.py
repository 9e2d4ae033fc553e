"""What a worker asks of the engine that runs its model."""

import logging
from abc import ABC, abstractmethod
from contextlib import ExitStack

from cleave.checkpoint.source import Checkpoint
from cleave.engine.sequence import Sequence
from cleave.errors import CleaveError, ContextLengthExceeded, InvalidRequest
from cleave.v1.cluster_pb2 import Load
from cleave.v1.job_pb2 import Job

log = logging.getLogger(__name__)


class Engine(ABC):
    """One thread drives it. Only `check` and `load` may be called from another."""

    def __init__(self, checkpoint: Checkpoint, fingerprint: str) -> None:
        self.checkpoint = checkpoint
        self.fingerprint = fingerprint  # equal among workers that give equal bits
        self.held = ExitStack()  # what ends with the engine

    @abstractmethod
    def add(self, sequence: Sequence) -> None:
        """The sequence stays, finished or not, until it is removed."""

    @abstractmethod
    def remove(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def step(self) -> bool:
        """False when nothing can move until something is changed from outside."""

    @abstractmethod
    def load(self) -> Load:
        """The tokens and blocks; the worker adds the rest."""

    def close(self) -> None:
        self.held.close()

    def check(self, job: Job, token_ids: list[int], more: int = 0) -> None:
        """Kernels do not check their indices, and a job may come from a preprocessor with other settings."""
        limit, prompt = self.checkpoint.max_model_len, len(job.token_ids)
        if len(token_ids) + more > limit:
            raise ContextLengthExceeded(
                f"This model's maximum context length is {limit} tokens, but {len(token_ids) + more} were requested.",
                param="prompt",
            )
        if not prompt or min(token_ids) < 0 or max(token_ids) >= self.checkpoint.config.vocab_size:
            raise InvalidRequest("The prompt must be one or more tokens of the vocabulary.", param="prompt")
        rows = [-1, *(row for media in job.media for row in media.rows), prompt]
        if rows != sorted(set(rows)) or len(job.rotary_positions) not in (0, 3 * prompt):
            raise InvalidRequest("The pictures' positions do not fit the prompt.", param="messages")


def contain(error: Exception) -> CleaveError:
    """The error to end one request with, when the code that serves it alone has raised."""
    if isinstance(error, CleaveError):
        return error
    log.error("A request failed", exc_info=error)
    return CleaveError(f"The request failed in a worker with {type(error).__name__}.")
