"""Applies a row's rules to logits in host memory."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cleave.engine.sampling.draw import draw
from cleave.engine.sampling.scores import score
from cleave.ops.base import DeviceSampler, Floats, Tensor, Tensors
from cleave.ops.sampling import Ask, Drawn, Rules, TokenIds, certain

# [256, 8] for each byte of a bit mask, the most that its tokens' logits may be.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), np.inf, -np.inf
).astype(np.float32)


class HostSampler(DeviceSampler):
    """For a device that answers at once. It keeps no token, so a step needs no placeholders."""

    rows, slots = 64, 0

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def begin(self, logits: Tensor, asks: Sequence[Ask]) -> Callable[[], list[Drawn | Exception]]:
        rows, answers = self._tensors.to_numpy(logits), list[Drawn | Exception]()
        for row, rules, _ in asks:
            try:
                answers.append(choose(rows[row], rules))
            except Exception as error:
                answers.append(error)
        return lambda: answers

    def fence(self) -> Callable[[], None]:
        return lambda: None


def choose(logits: Floats, rules: Rules) -> Drawn:
    """May overwrite `logits`, which are [vocab]."""
    top, token_id, replaced = rules.top_logprobs, rules.forced, False
    scored = logits
    if token_id is None:
        if top is not None and rules.raw_logprobs:
            scored = logits.copy()
        _adjust(logits, rules)
        token_id = _draw(logits, rules)
        if replaced := token_id in rules.replaced:
            token_id = rules.replacement
    if top is None:
        return Drawn(token_id, None, replaced)
    if not rules.raw_logprobs and (replaced or rules.forced is not None):
        return Drawn(token_id, certain(token_id, min(top, len(logits))), replaced)
    return Drawn(token_id, score(scored, token_id, top), replaced)


def _adjust(logits: Floats, rules: Rules) -> None:
    for processor in rules.processors:
        processor(logits)
    if rules.bias is not None:
        logits += rules.bias.values
    if rules.factors is not None:
        factors = rules.factors.values
        (np.minimum if rules.repetition > 1 else np.maximum)(logits * factors, logits / factors, out=logits)
    if rules.penalties is not None:
        logits -= rules.penalties.values
    if len(rules.banned):
        logits[rules.banned] = -np.inf
    if rules.allowed is not None:
        np.minimum(logits, _CEILINGS.take(rules.allowed, axis=0).ravel()[: len(logits)], out=logits)
    if len(rules.put_off):
        _put_off(logits, rules.put_off)


def _put_off(logits: Floats, ending_ids: TokenIds) -> None:
    kept = logits[ending_ids]
    logits[ending_ids] = -np.inf
    if logits.max() == -np.inf:
        logits[ending_ids] = kept


def _draw(logits: Floats, rules: Rules) -> int:
    """Leaves `logits` with their temperature applied."""
    best = int(logits.argmax())  # of NaNs, the first
    peak = float(logits[best])
    if not math.isfinite(peak):
        raise rules.fault(peak)
    if not rules.scale:
        return best
    logits -= peak
    if rules.scale != 1:
        with np.errstate(over="ignore"):
            logits *= rules.scale
    return draw(logits, rules.randomness, top_k=rules.top_k, top_p=rules.top_p, min_p=rules.min_p)
