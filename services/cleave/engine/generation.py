"""A sequence that grows by sampling: one choice of a job."""

from collections.abc import Callable

from cleave.engine.drafts import Drafter
from cleave.engine.sampling.sampler import SamplerState
from cleave.engine.sequence import Sequence
from cleave.ops.sampling import Drawn, Rules
from cleave.v1.decode_pb2 import Output
from cleave.v1.job_pb2 import Choice, Job


class Generation(Sequence):
    def __init__(
        self, job: Job, choice: Choice, sampler: SamplerState, listener: Callable[["Generation"], None]
    ) -> None:
        super().__init__(sampler.shared.job, [*sampler.shared.token_ids, *choice.token_ids], listener)
        self.stream = choice.stream
        self._output: Output | None = None
        self._held = False
        self._drafter = Drafter(self.token_ids)
        self._guesses: list[int] = []  # at the tokens that are next to be accepted
        self._sampler = sampler
        self._limit = len(job.token_ids) + job.sampling.max_tokens

    @property
    def room(self) -> int:
        return self._limit - len(self.token_ids)

    @property
    def runnable(self) -> bool:
        return super().runnable and self._sampler.ready

    def propose(self, limit: int) -> list[int]:
        # With its last token still on the device, the first guess is at that one and needs no row.
        unread = self.flying is not None and self.flying.drawing is not None
        self._guesses = self._drafter.propose(min(limit + unread, self.room - 1))
        return self._guesses[unread:]

    def rules(self, position: int, vocab_size: int) -> Rules:
        return self._sampler.rules(vocab_size)

    def accept(self, drawn: Drawn) -> bool:
        sampled = self._sampler.accept(drawn)
        self.token_ids.append(sampled.token_id)
        if self._output is None:
            self._output = Output(stream=self.stream)
        self._output.token_ids.append(sampled.token_id)
        if sampled.scores is not None:
            self._output.scores.append(sampled.scores)
        self._output.finish_reason = sampled.finish_reason
        self._held = sampled.held
        if not self._guesses:
            return False
        right = self._guesses.pop(0) == sampled.token_id and not sampled.finish_reason
        if not right:
            self._guesses.clear()
        return right

    def take_output(self) -> Output | None:
        """The tokens sampled since the last call, unless the sampler wants them to go with the next."""
        if self._held:
            return None
        output, self._output = self._output, None
        return output
