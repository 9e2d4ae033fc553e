"""A sequence computed up to its last token, which is left for whoever samples."""

from collections.abc import Iterable

from cleave.engine.images import PixelsByDigest
from cleave.engine.sequence import Sequence
from cleave.ops.base import Floats
from cleave.ops.sampling import Drawn, Rules
from cleave.v1.decode_pb2 import Scores
from cleave.v1.job_pb2 import Job


class PromptSequence(Sequence):
    """When `scored`, it also gathers the logprobs of every token but the first."""

    def __init__(self, job: Job, token_ids: list[int], pixels: PixelsByDigest | None = None, *, scored: bool) -> None:
        super().__init__(job, token_ids, pixels)
        self.scores: list[Scores] = []
        self.state = b""  # its last token's hidden state, if it runs that
        self.kept = range(0)  # the blocks that prefill keeps in its caller's place; written by whoever made it
        self._scored = scored

    @property
    def target(self) -> int:
        return len(self.token_ids) - 1

    @property
    def reusable(self) -> int:
        return len(self.scores) if self._scored else self.target

    def rules(self, position: int, vocab_size: int) -> Rules:
        return Rules(forced=self.token_ids[position + 1], top_logprobs=self.job.reporting.prompt_logprobs)

    def accept(self, drawn: Drawn) -> None:
        assert drawn.scores is not None
        self.scores.append(drawn.scores)

    def adopt_scores(self, scores: Iterable[Scores]) -> None:
        """All of them, from the worker that computed it."""
        self.scores = list(scores)


class WholePromptSequence(PromptSequence):
    """It runs its last token too, so that whoever samples needs only the model's head."""

    reads_logits = False

    def __init__(self, job: Job, token_ids: list[int]) -> None:
        super().__init__(job, token_ids, scored=False)

    @property
    def target(self) -> int:
        return len(self.token_ids)

    @property
    def reusable(self) -> int:
        return len(self.token_ids) - 1

    def read(self, position: int, state: Floats) -> None:
        self.state = state.tobytes()
