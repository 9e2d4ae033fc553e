"""The request's own changes to the logits: biases, penalties and banned words."""

import sys
from collections import Counter
from typing import Protocol

import numpy as np

from cleave.engine.sampling.shared import ID_BYTES, TokenLists
from cleave.ops.sampling import Rules, Table
from cleave.v1.job_pb2 import Job


class Adjustment(Protocol):
    def describe(self, rules: Rules) -> None:
        """Adds its part to the next token's rules, and changes nothing else."""

    def observe(self, token_id: int) -> None: ...


class LogitBias:
    def __init__(self, biases: Table) -> None:
        self._biases = biases

    def describe(self, rules: Rules) -> None:
        rules.bias = self._biases

    def observe(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        # Kept where float32 neither overflows nor turns 0 times infinity into NaN.
        self._penalty = min(max(job.sampling.repetition_penalty, 1e-18), 1e18)
        self._factors = Table(vocab_size, 1)
        self._factors.values[np.array(job.token_ids, np.intp)] = self._penalty

    def describe(self, rules: Rules) -> None:
        rules.repetition, rules.factors = self._penalty, self._factors

    def observe(self, token_id: int) -> None:
        self._factors.set(token_id, self._penalty)


class CountPenalties:
    """The presence and frequency penalties, which see the reply alone."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self._presence, self._frequency = job.sampling.presence_penalty, job.sampling.frequency_penalty
        self._counts: Counter[int] = Counter()
        self._penalties = Table(vocab_size, 0)

    def describe(self, rules: Rules) -> None:
        rules.penalties = self._penalties

    def observe(self, token_id: int) -> None:
        self._counts[token_id] += 1
        self._penalties.set(token_id, self._presence + self._frequency * self._counts[token_id])


class BannedRuns:
    """Bans each token that would complete one of the job's runs within the reply."""

    def __init__(self, lists: TokenLists) -> None:
        self._lists = lists
        self._recent, self._last = b"", -1

    def describe(self, rules: Rules) -> None:
        endings = self._lists.endings_after(self._last)
        rules.ban(self._lists.always_banned, *(ids.get(self._recent[-size:], ()) for size, ids in endings.items()))

    def observe(self, token_id: int) -> None:
        if longest := self._lists.longest_run:
            self._recent = (self._recent + token_id.to_bytes(ID_BYTES, sys.byteorder))[-longest * ID_BYTES :]
            self._last = token_id


def adjustments_for(job: Job, lists: TokenLists, vocab_size: int) -> list[Adjustment]:
    """Only those that the job asks for."""
    sampling = job.sampling
    adjustments: list[Adjustment] = []
    if lists.biased:
        adjustments.append(LogitBias(lists.bias(vocab_size)))
    if sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1:
        adjustments.append(RepetitionPenalty(job, vocab_size))
    if sampling.presence_penalty or sampling.frequency_penalty:
        adjustments.append(CountPenalties(job, vocab_size))
    if lists.bans:
        adjustments.append(BannedRuns(lists))
    return adjustments
