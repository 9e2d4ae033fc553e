"""A run of tokens whose KV an engine computes. Subclasses say what the model's outputs are for."""

import logging
from dataclasses import dataclass
from itertools import count

from cleave.engine.images import PixelsByDigest, SequenceImages
from cleave.errors import CleaveError
from cleave.kv.manager import BlockOwner
from cleave.ops.base import Floats
from cleave.ops.sampling import Drawn, Rules
from cleave.v1.job_pb2 import Job

log = logging.getLogger(__name__)

_arrivals = count()


class Sequence(BlockOwner):
    reads_logits = True  # else hidden states
    preemptible = True

    def __init__(self, job: Job, token_ids: list[int], pixels: PixelsByDigest | None = None) -> None:
        super().__init__(job, token_ids)
        self.caller, self.request = job.caller, f"{job.caller}/{job.request_id}"
        self.rank = (job.priority, next(_arrivals))  # lower goes first, among one caller's
        self.images = SequenceImages(job, pixels) if job.media or job.rotary_positions else None
        # Written by whoever made it:
        self.parent: Sequence | None = None  # a prefix of this one: wait for it, then share its blocks
        # By its own methods, as is `token_ids`:
        self.finished = False  # it needs no further step and no block
        self.error: CleaveError | None = None
        # By the scheduler:
        self.admitted = False
        self.admissions = 0  # how often it has been given blocks
        self.in_flight: Chunk | None = None  # its share of a step that is launched and not yet collected
        self.last_state = b""  # its last token's hidden state, where prefill has run that token too
        self.preempted = False
        self.overtaken = 0  # tokens of later sequences that were let in while it waited

    @property
    def target(self) -> int:
        """How many tokens to compute."""
        return len(self.token_ids)

    @property
    def remaining(self) -> int:
        return self.target - self.computed

    @property
    def placeholder(self) -> int | None:
        """The negative id that stands for its newest token, while only the device knows that."""
        return None if self.in_flight is None else self.in_flight.placeholder

    @property
    def due(self) -> int:
        """How many tokens the next step could run."""
        if (in_flight := self.in_flight) is None:
            return self.target - self.computed
        return self.target - in_flight.stop + (in_flight.placeholder is not None)

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return 0

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: the outputs of the others are needed."""
        return len(self.token_ids) - 1

    @property
    def pinned(self) -> bool:
        return not self.preemptible or self.receiving is not None

    @property
    def lacking(self) -> list[bytes]:
        """The digests of the images that it has yet to compute, and has no pixels for."""
        return [] if self.images is None else self.images.lacking(self.computed)

    @property
    def runnable(self) -> bool:
        return not self.finished and self.receiving is None and not (self.images and self.lacking)

    def chunk(self, count: int) -> "Chunk":
        """The first `count` of the tokens that are due."""
        in_flight = self.in_flight
        start = self.computed if in_flight is None else in_flight.stop
        if in_flight is not None and in_flight.placeholder is not None:
            return Chunk(self, start, [in_flight.placeholder])
        return Chunk(self, start, self.token_ids[start : start + count])

    def outputs(self, start: int, stop: int) -> range:
        """The positions among these whose outputs it reads."""
        return range(max(start, self.reusable), stop)

    def read(self, position: int, state: Floats) -> None:
        """Takes one position's hidden state, if it reads no logits."""

    def rules(self, position: int, vocab_size: int) -> Rules:
        """What to make of one position's logits."""
        return Rules()

    def accept(self, drawn: Drawn) -> None:
        """Takes what its rules gave."""

    def fail(self, error: Exception) -> None:
        self.error, self.finished = contain(error), True


@dataclass(slots=True, eq=False)
class Chunk:
    """A sequence's share of one step."""

    sequence: Sequence
    start: int
    token_ids: list[int]
    drafts: int = 0  # how many draft tokens the scheduler put at their end
    placeholder: int | None = None  # for the token after it, where the device keeps that

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


def contain(error: Exception) -> CleaveError:
    """The error to end one request with, when the code that serves it alone has raised."""
    if isinstance(error, CleaveError):
        return error
    log.error("A request failed", exc_info=error)
    return CleaveError(f"The request failed in a worker with {type(error).__name__}.")
