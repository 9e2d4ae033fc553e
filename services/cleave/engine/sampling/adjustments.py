"""The request's own changes to the logits: biases, penalties and banned words."""

from collections import Counter, defaultdict, deque
from typing import Protocol

import numpy as np

from cleave.ops.base import Floats
from cleave.v1.job_pb2 import Job


class Adjustment(Protocol):
    def apply(self, logits: Floats) -> None: ...

    def observe(self, token_id: int) -> None: ...


class LogitBias:
    def __init__(self, job: Job) -> None:
        ids, biases = zip(*job.sampling.logit_bias.items(), strict=True)
        self._ids, self._biases = np.array(ids), np.array(biases, np.float32)

    def apply(self, logits: Floats) -> None:
        logits[self._ids] += self._biases

    def observe(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        # Kept where float32 neither overflows nor turns 0 times infinity into NaN.
        self._penalty = min(max(job.sampling.repetition_penalty, 1e-18), 1e18)
        self._choose = np.minimum if self._penalty > 1 else np.maximum
        self._factors = np.ones(vocab_size, np.float32)
        self._factors[np.array(job.token_ids, np.intp)] = self._penalty

    def apply(self, logits: Floats) -> None:
        self._choose(logits * self._factors, logits / self._factors, out=logits)

    def observe(self, token_id: int) -> None:
        self._factors[token_id] = self._penalty


class CountPenalties:
    """The presence and frequency penalties, which see the reply alone."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self._presence, self._frequency = job.sampling.presence_penalty, job.sampling.frequency_penalty
        self._counts: Counter[int] = Counter()
        self._penalties = np.zeros(vocab_size, np.float32)

    def apply(self, logits: Floats) -> None:
        logits -= self._penalties

    def observe(self, token_id: int) -> None:
        self._counts[token_id] += 1
        self._penalties[token_id] = self._presence + self._frequency * self._counts[token_id]


class BannedRuns:
    """Bans each token that would complete one of the job's runs within the reply."""

    def __init__(self, job: Job) -> None:
        endings = defaultdict(list)
        for run in job.banned:
            if run.ids:
                endings[tuple(run.ids[:-1])].append(run.ids[-1])
        self._endings = dict(endings)
        self._lengths = {len(beginning) for beginning in endings}
        self._recent: deque[int] = deque(maxlen=max(self._lengths, default=0))

    def apply(self, logits: Floats) -> None:
        recent = tuple(self._recent)
        for length in self._lengths:
            if length <= len(recent) and (ids := self._endings.get(recent[len(recent) - length :])):
                logits[ids] = -np.inf

    def observe(self, token_id: int) -> None:
        self._recent.append(token_id)


def adjustments_for(job: Job, vocab_size: int) -> list[Adjustment]:
    """Only those that the job asks for, in the order that they apply."""
    sampling = job.sampling
    adjustments: list[Adjustment] = []
    if sampling.logit_bias:
        adjustments.append(LogitBias(job))
    if sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1:
        adjustments.append(RepetitionPenalty(job, vocab_size))
    if sampling.presence_penalty or sampling.frequency_penalty:
        adjustments.append(CountPenalties(job, vocab_size))
    if job.banned:
        adjustments.append(BannedRuns(job))
    return adjustments
