"""A run of tokens whose KV an engine computes. Subclasses say what the model's outputs are for."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, Self

from cleave.engine.pictures import Pictures
from cleave.engine.sampling.host import choose
from cleave.errors import CleaveError
from cleave.ops.base import Floats
from cleave.ops.sampling import Drawn, Rules
from cleave.v1.job_pb2 import Job

_arrivals = count()


class Sequence:
    reads_logits = True  # else hidden states
    enters_cache: ClassVar[bool] = True

    def __init__(self, job: Job, token_ids: list[int], listener: Callable[[Self], None]) -> None:
        self.job = job
        self.token_ids = token_ids
        # Hears, on the engine's thread, when the sequence is admitted, has moved on or has an error.
        self.listener: Callable[[Any], None] = listener
        self.caller, self.request = job.caller, f"{job.caller}/{job.request_id}"
        self.rank = (job.priority, next(_arrivals))  # lower goes first, among one caller's
        self.pictures = Pictures(job) if job.media or job.rotary_positions else None
        self.origin: Sequence | None = None  # a prefix of this one: wait for it, then share its blocks
        self.admitted = False
        self.blocks = array("i")
        self.computed = 0  # tokens whose KV is in `blocks`
        self.flying: Chunk | None = None  # its share of a step that a device has been given, and that is not read yet
        self.work = 0  # prompt tokens that any worker has run through the model for it
        self.preempted = False
        self.overtaken = 0  # tokens of later sequences that were let in while it waited
        self.pinned = False  # a hand-off is using its blocks, so it cannot be preempted
        self.paused = False
        self.error: CleaveError | None = None

    @property
    def target(self) -> int:
        """How many tokens to compute."""
        return len(self.token_ids)

    @property
    def remaining(self) -> int:
        return self.target - self.computed

    @property
    def due(self) -> int:
        """How many tokens the next step could run."""
        if (flying := self.flying) is None:
            return self.target - self.computed
        return self.target - flying.stop + (flying.drawing is not None)

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return 0

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: the outputs of the others are needed."""
        return len(self.token_ids) - 1

    @property
    def runnable(self) -> bool:
        return not self.paused and self.error is None

    def chunk(self, count: int) -> "Chunk":
        """The first `count` of the tokens that are due."""
        flying = self.flying
        start = self.computed if flying is None else flying.stop
        if flying is not None and flying.drawing is not None:
            return Chunk(self, start, [flying.drawing])
        return Chunk(self, start, self.token_ids[start : start + count])

    def propose(self, limit: int) -> list[int]:
        """Guesses at up to `limit` further tokens, to run in the same step as the last one."""
        return []

    def outputs(self, start: int, stop: int) -> range:
        """The positions among these whose outputs it reads."""
        return range(max(start, self.reusable), stop)

    def read(self, position: int, output: Floats) -> bool:
        """Takes one position's output on the host, and may overwrite it. Answers as `accept` does."""
        return self.accept(choose(output, self.rules(position, len(output))))

    def rules(self, position: int, vocab_size: int) -> Rules:
        """What to make of one position's logits."""
        return Rules()

    def accept(self, drawn: Drawn) -> bool:
        """Takes what its rules gave. False when the step's later rows for this sequence are of no use."""
        return True


@dataclass(slots=True)
class Chunk:
    """A sequence's share of one step."""

    sequence: Sequence
    start: int
    token_ids: list[int]
    drawing: int | None = None  # the negative id that stands for the token after it, until the host has read that

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)
