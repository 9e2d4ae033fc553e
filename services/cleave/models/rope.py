"""RoPE frequencies: plain, or stretched for long contexts linearly, as Llama 3 does, or by YaRN."""

import math

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.config import ModelConfig, Rope
from cleave.ops.base import Ints, Rotary


def make_rotary(config: ModelConfig, *, interleaved: bool = False, axes: Ints | None = None) -> Rotary:
    rope, pairs = config.rope, config.head_size // 2
    frequencies = rope.rope_theta ** (-np.arange(pairs) / pairs)
    trained = rope.original_max_position_embeddings or config.positions
    slowed = _slowed_fraction(rope, frequencies, trained)
    frequencies *= 1 - slowed + slowed / (rope.factor or 1)
    return Rotary(frequencies.astype(np.float32), _scale(rope), interleaved, axes)


def _slowed_fraction(rope: Rope, frequencies: NDArray[np.float64], trained: int) -> NDArray[np.float64]:
    """For each pair, from 0 (it rotates as it was trained to) to 1 (`factor` times more slowly)."""
    pairs = len(frequencies)
    if rope.rope_type == "llama3":
        rotations = trained * frequencies / math.tau  # within the trained context
        return np.clip((rope.high_freq_factor - rotations) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    if rope.rope_type == "yarn":
        # The pairs that rotate beta_fast and beta_slow times within the trained context.
        first, last = (
            pairs * math.log(trained / (math.tau * n), rope.rope_theta) for n in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return np.full(pairs, float(rope.rope_type == "linear"))


def _scale(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor or 1, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
