"""The likeliest tokens of a row of logits, and the logprobs reported for it."""

import numpy as np
from numpy.typing import NDArray

from cleave.ops.base import Floats
from cleave.v1.decode_pb2 import Scores

_LANES = 1024


def likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, best first; of equal ones, the lowest id first."""
    count = min(count, len(logits))
    candidates = logits
    if count <= _LANES // 4 and len(logits) >= 2 * _LANES:
        # The maxima of disjoint lanes are logits too, so their count-th largest is at most the row's.
        candidates = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    bound = np.partition(candidates, -count)[-count]
    ids = np.flatnonzero(logits > bound)
    if len(ids) < count:
        ids = np.concatenate((ids, np.flatnonzero(logits == bound)[: count - len(ids)]))
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def score(logits: Floats, token_id: int, top: int) -> Scores:
    """The token's logprob and rank, with the `top` likeliest tokens. Leaves `logits` as they are."""
    shifted = logits - logits.max()
    log_total = np.log(np.exp(shifted).sum())
    scores = Scores(logprob=shifted[token_id] - log_total, rank=int(np.count_nonzero(logits > logits[token_id])) + 1)
    if top > 0:
        ids = likeliest(logits, top)
        scores.top_ids.extend(ids.tolist())
        scores.top_logprobs.extend((shifted[ids] - log_total).tolist())
    return scores
