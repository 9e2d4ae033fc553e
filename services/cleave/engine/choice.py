"""A sequence that grows by sampling: one choice of a job."""

from cleave.engine.images import PixelsByDigest
from cleave.engine.sampling.sampler import SamplerState
from cleave.engine.sequence import Sequence
from cleave.ops.sampling import Drawn, Rules
from cleave.v1.decode_pb2 import Output
from cleave.v1.job_pb2 import Choice


class ChoiceSequence(Sequence):
    def __init__(self, choice: Choice, sampler: SamplerState, pixels: PixelsByDigest | None = None) -> None:
        super().__init__(sampler.shared.job, [*sampler.shared.token_ids, *choice.token_ids], pixels)
        self.stream = choice.stream
        self._output: Output | None = None
        self._held = False
        self._sampler = sampler
        self._limit = len(self.job.token_ids) + self.job.sampling.max_tokens

    @property
    def room(self) -> int:
        return self._limit - len(self.token_ids)

    @property
    def runnable(self) -> bool:
        return super().runnable and self._sampler.ready

    def rules(self, position: int, vocab_size: int) -> Rules:
        return self._sampler.rules(vocab_size)

    def accept(self, drawn: Drawn) -> None:
        sampled = self._sampler.accept(drawn)
        self.token_ids.append(sampled.token_id)
        if self._output is None:
            self._output = Output(stream=self.stream)
        self._output.token_ids.append(sampled.token_id)
        if sampled.scores is not None:
            self._output.scores.append(sampled.scores)
        self._output.finish_reason = sampled.finish_reason
        self._held, self.finished = sampled.held, bool(sampled.finish_reason)

    def take_output(self) -> Output | None:
        """The tokens sampled since the last call, unless the sampler wants them to go with the next."""
        if self._held:
            return None
        output, self._output = self._output, None
        return output
