"""Draws a token under min-p, top-k and top-p, without sorting the vocabulary."""

import math
import struct
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count

import numpy as np
from numpy.typing import NDArray

from cleave.engine.sampling.scores import likeliest
from cleave.ops.base import Floats
from cleave.ops.sampling import NEGLIGIBLE

_BLOCK = 256


def uniforms(seed: int, choice: int, position: int) -> Iterator[float]:
    """Numbers in [0, 1) that depend on the arguments alone, so any worker can draw any position again."""
    for attempt in count():
        digest = blake2b(struct.pack("<4q", seed, choice, position, attempt), digest_size=8).digest()
        yield (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def draw(logits: Floats, randomness: Iterator[float], *, top_k: int, top_p: float, min_p: float) -> int:
    """`logits` have their temperature applied and a maximum of 0. Top-p weighs what min-p and top-k have left."""
    ids = likeliest(logits, top_k) if 0 < top_k < len(logits) else None  # None: the whole vocabulary
    if ids is not None:
        logits = logits[ids]
    likely = logits >= math.log(max(min_p, NEGLIGIBLE))
    # Picking out a few beats exponentials of them all, most of all when those underflow.
    if min_p > 0 or np.count_nonzero(likely) < len(likely) // 16:
        ids, logits = _keep(np.flatnonzero(likely), ids, logits)
    weights = np.exp(logits)

    nucleus = top_p * float(weights.sum()) if top_p < 1 else None
    while True:
        picked = _pick(weights, next(randomness))
        if nucleus is not None:
            # A token is in the nucleus if the likelier ones do not fill it. If they do, draw again among them alone.
            likelier = np.flatnonzero(weights > weights[picked])
            if len(likelier) and weights[likelier].sum() >= nucleus:
                ids, weights = _keep(likelier, ids, weights)
                continue
        return picked if ids is None else int(ids[picked])


def _keep(kept: NDArray[np.intp], ids: NDArray[np.intp] | None, weights: Floats) -> tuple[NDArray[np.intp], Floats]:
    return kept if ids is None else ids[kept], weights[kept]


def _pick(weights: Floats, uniform: float) -> int:
    """Inverts the cumulative weights a block at a time: a running sum over a whole vocabulary is slow."""
    start = 0
    if len(weights) > _BLOCK:
        block, uniform = _invert(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
        start = block * _BLOCK
    return start + _invert(weights[start : start + _BLOCK], uniform)[0]


def _invert(weights: Floats, uniform: float) -> tuple[int, float]:
    """The entry that `uniform` falls in, never one of weight 0, and how far into it."""
    sums = weights.cumsum(dtype=np.float64)
    target = min(uniform, 1 - 2**-52) * float(sums[-1])
    index = int(sums.searchsorted(target, side="right"))
    before = float(sums[index - 1]) if index else 0.0
    return index, (target - before) / (float(sums[index]) - before)
