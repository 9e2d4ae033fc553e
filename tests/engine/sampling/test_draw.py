"""Draws and logprobs against the textbook's sort-and-sum, in float64."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleave.engine.sampling.draw import draw, uniforms
from cleave.engine.sampling.scores import likeliest, score

DRAWS = 3000


def distribution(logits, top_k, top_p, min_p):
    ranked = sorted(((math.exp(float(logit)), token) for token, logit in enumerate(logits)), reverse=True)
    ranked = [entry for entry in ranked if entry[0] >= min_p * ranked[0][0]][: top_k or None]
    total, kept, mass = sum(weight for weight, _ in ranked), {}, 0.0
    for weight, token in ranked:
        kept[token] = weight
        mass += weight
        if mass >= top_p * total:
            break
    return {token: weight / mass for token, weight in kept.items()}


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(0, 1, 0), (5, 1, 0), (400, 1, 0), (0, 0.9, 0), (0, 0.3, 0), (0, 1, 0.1), (12, 0.8, 0.02), (0, 0, 0), (1, 1, 0)],
)
def test_tokens_come_as_often_as_their_probability(top_k, top_p, min_p):
    logits = np.random.default_rng(1).standard_normal(2500, np.float32) * 3
    logits -= logits.max()
    expected = distribution(logits, top_k, top_p, min_p)

    drawn = [draw(logits, uniforms(7, 0, at), top_k=top_k, top_p=top_p, min_p=min_p) for at in range(DRAWS)]

    assert set(drawn) <= set(expected)
    counts = np.bincount(drawn, minlength=len(logits))
    common = [token for token, probability in expected.items() if probability * DRAWS >= 10]
    for tokens in [*([token] for token in common), [token for token in expected if token not in common]]:
        probability = min(sum(expected[token] for token in tokens), 1)
        deviation = math.sqrt(DRAWS * probability * (1 - probability))
        assert abs(counts[tokens].sum() - DRAWS * probability) <= 4 * deviation + 1e-6


@pytest.mark.parametrize("uniform", [0, 0.5, 1 - 2**-53])
def test_a_banned_token_is_never_drawn_at_the_ends_of_the_range(uniform):
    logits = np.full(1000, -np.inf, np.float32)
    logits[[300, 700]] = 0
    assert draw(logits, iter([uniform]), top_k=0, top_p=1, min_p=0) == (300 if uniform < 0.5 else 700)


def test_randomness_depends_on_seed_choice_and_position_alone():
    arguments = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (-(2**63), 0, 0), (2**63 - 1, 0, 0)]
    first = [next(uniforms(*each)) for each in arguments]
    assert len(set(first)) == len(arguments)
    assert first == [next(uniforms(*each)) for each in arguments]


@given(st.integers(0, 99), st.sampled_from([3, 500, 2048, 5001]), st.integers(1, 600), st.sampled_from([0, 0.5, 0.999]))
def test_likeliest_equals_a_full_sort_even_with_ties_and_bans(seed, size, count, banned):
    random = np.random.default_rng(seed)
    logits = random.standard_normal(size, np.float32).round(seed % 4)
    logits[random.random(size) < banned] = -np.inf
    assert likeliest(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


def test_scores_are_the_log_softmax_with_a_rank():
    logits = np.log(np.array([0.1, 0.6, 0.05, 0.25], np.float32)) + 40

    scores = score(logits, 0, 2)

    assert (scores.logprob, scores.rank) == (pytest.approx(math.log(0.1), abs=1e-5), 3)
    assert list(scores.top_ids) == [1, 3]
    assert list(scores.top_logprobs) == pytest.approx([math.log(0.6), math.log(0.25)], abs=1e-5)
