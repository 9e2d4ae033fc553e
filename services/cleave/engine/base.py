"""What a worker asks of the engine that runs its model."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import NamedTuple

from cleave.checkpoint.source import Checkpoint
from cleave.engine.adapters.pool import AdapterPool
from cleave.engine.sequence import Sequence
from cleave.errors import ContextLengthExceeded, InvalidRequest, PeerUnavailable
from cleave.models.classifier import ClassifierHead
from cleave.v1.cluster_pb2 import Load, Member
from cleave.v1.job_pb2 import Job


class StepResult(NamedTuple):
    ran: list[Sequence]  # that may have moved on or finished; with overlap, also some that were removed meanwhile
    busy: bool  # False when nothing can move until something is changed from outside


class Engine(ABC):
    """One thread drives it, with `admit` and `step` in turns. Only `check` and `load` may be called from another."""

    def __init__(self, checkpoint: Checkpoint, fingerprint: str, adapters: AdapterPool) -> None:
        self.checkpoint = checkpoint
        self.adapters = adapters
        self.fingerprint = fingerprint  # equal among workers that give equal bits
        self.head = ClassifierHead(checkpoint, checkpoint.classifier) if checkpoint.classifier else None
        self.held = ExitStack()  # what ends with the engine

    @abstractmethod
    def add(self, sequence: Sequence) -> None:
        """The sequence stays until it has `finished` or is removed."""

    @abstractmethod
    def remove(self, sequence: Sequence) -> None: ...

    def admit(self) -> list[Sequence]:
        """Those that got blocks, or more cached ones. Apart from `step`, so that their fetches begin before it."""
        return []

    @abstractmethod
    def step(self) -> StepResult: ...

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
            raise InvalidRequest("The images' positions do not fit the prompt.", param="messages")


def check_member(member: Member, job: Job) -> None:
    """Hands back a job that another worker should get."""
    if member.draining:
        raise PeerUnavailable(f"{member.peer.id} is draining.", member=member.peer.id)
    if job.model_key != member.model_key:
        raise PeerUnavailable(f"{member.peer.id} serves another model.", member=member.peer.id)
