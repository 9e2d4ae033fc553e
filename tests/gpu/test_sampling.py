"""The sampling kernels, against definitions in float64 that sort the vocabulary, and against the host's back end."""

import math
import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from cleave.engine.sampling import host
from cleave.engine.sampling.draw import uniforms
from cleave.errors import CleaveError, InvalidRequest
from cleave.ops.sampling import Ask, Rules, Table

SMALL, RAGGED, LARGE = 500, 4099, 151_936  # one tile; three, with rows that are not aligned; Qwen's
REAL = os.environ.get("TRITON_INTERPRET") != "1"  # a GPU has time for many more draws


@pytest.fixture(scope="module")
def ops(gpu_ops):
    return gpu_ops()


@pytest.fixture(scope="module")
def sample(ops):
    """One result for each of the rules, from one row of logits for all or from a row for each."""
    sampler_for = cache(ops.sampler)

    def sample(logits, rules):
        rows = np.atleast_2d(logits)
        sampler, tensor = sampler_for(rows.shape[1]), ops.tensors.from_numpy(rows)
        asks = [Ask(index % len(rows), each) for index, each in enumerate(rules)]
        pieces = [sampler.begin(tensor, asks[at : at + sampler.rows]) for at in range(0, len(asks), sampler.rows)]
        return [result for piece in pieces for result in piece()]

    return sample


@pytest.fixture(params=[SMALL, RAGGED, LARGE] if REAL else [RAGGED])
def vocab(request):
    return request.param


def noise(vocab, seed=0, spread=3, step=None):
    """`step` rounds the logits, so that many are equal."""
    logits = np.random.default_rng([vocab, seed]).normal(0, spread, vocab)
    return (np.round(logits / step) * step if step else logits).astype(np.float32)


def best_first(logits):
    return np.argsort(-logits, kind="stable")


def distribution(logits, scale, top_k=0, top_p=1, min_p=0):
    weights = np.exp((logits.astype(np.float64) - logits.max()) * scale)
    weights[weights < min_p] = 0
    if top_k:
        weights[best_first(logits)[top_k:]] = 0
    ranked = np.sort(weights)[::-1]
    last = min(np.searchsorted(ranked.cumsum(), top_p * ranked.sum()), len(ranked) - 1)
    weights[weights < ranked[last]] = 0
    return weights / weights.sum()


def assert_inverts(sample, logits, settings, points):
    """Cumulative weights run by id, or under top-k from the best token down."""
    chances = distribution(logits, **settings)
    order = best_first(logits) if 0 < settings.get("top_k", 0) < len(logits) else np.arange(len(logits))
    ends = np.empty(len(logits))
    ends[order] = chances[order].cumsum()
    results = sample(logits, [Rules(randomness=iter([point]), **settings) for point in points])
    for point, (token, *_) in zip(points, results, strict=True):
        assert chances[token] > 0
        assert ends[token] - chances[token] - 3e-6 <= point <= ends[token] + 3e-6


def assert_scores(scores, logits, token, top, scale=1):
    scaled = (logits.astype(np.float64) - logits.max()) * scale
    logprobs, ids = scaled - math.log(np.exp(scaled).sum()), best_first(logits)[:top]
    assert (scores.rank, list(scores.top_ids)) == (1 + (logits > logits[token]).sum(), ids.tolist())
    assert [scores.logprob, *scores.top_logprobs] == pytest.approx(logprobs[[token, *ids]], abs=2e-5)


def table(vocab, usual, entries):
    made = Table(vocab, usual)
    for token, value in entries.items():
        made.set(token, value)
    return made


def test_greedy_takes_the_lowest_of_the_likeliest(sample, vocab):
    rows = np.stack([noise(vocab), noise(vocab, step=4), -np.abs(noise(vocab)) - 1, np.zeros(vocab, np.float32)])
    rows[0, -1], rows[3, :7] = 99, -0.0
    assert [drawn.token_id for drawn in sample(rows, [Rules()] * 4)] == rows.argmax(1).tolist()


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (None, {"scale": 1}),
        (None, {"scale": 0.3, "min_p": 0.2}),
        (None, {"scale": 1, "top_k": 2**31 - 1}),
        (None, {"scale": 0.5, "top_k": 20}),
        (None, {"scale": 0.1, "top_k": 450}),
        (None, {"scale": 0.6, "top_k": 40, "top_p": 0.7, "min_p": 0.01}),
        (2, {"scale": 0.2, "top_k": 30}),
        (2, {"scale": 0.2, "top_k": 60, "top_p": 0.5}),
        (99, {"scale": 1, "top_k": 5}),
    ],
)
def test_a_draw_inverts_the_distribution_that_the_settings_leave(sample, vocab, step, settings):
    points = [0, 1 - 2**-53, *np.random.default_rng(vocab).random(500 if REAL else 1)]
    assert_inverts(sample, noise(vocab, step=step), settings, points)


def test_a_real_vocabulary_is_sampled_and_scored(sample):
    logits = noise(LARGE)
    logits[:300] += 6  # as a tokenizer's commonest tokens lie together
    assert_inverts(sample, logits, {"scale": 1, "top_k": 50, "top_p": 0.9}, [0.6])
    rules = Rules(scale=1, top_p=0.05, randomness=iter([0.99]), top_logprobs=20)
    ((token, scores, _),) = sample(logits, [rules])
    assert distribution(logits, 1, top_p=0.05)[token] > 0
    assert_scores(scores, logits, token, 20)


@pytest.mark.parametrize(("size", "top_p", "step"), [(SMALL, 0.5, 1.5), (LARGE, 0.1, None)][: 1 + REAL])
def test_top_p_alone_draws_from_the_nucleus_in_proportion(sample, size, top_p, step):
    logits, count = noise(size, spread=2, step=step), 20_000 if REAL else 50
    chances = distribution(logits, 1, top_p=top_p)
    results = sample(logits, [Rules(scale=1, top_p=top_p, randomness=uniforms(5, 0, at)) for at in range(count)])
    seen, kept = np.bincount([drawn.token_id for drawn in results], minlength=size), chances > 0
    assert kept.sum() > 2 and not seen[~kept].any()
    chi_square, freedom = ((seen[kept] - count * chances[kept]) ** 2 / (count * chances[kept])).sum(), kept.sum() - 1
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("step", [None, 2])
def test_scores_are_the_log_softmax_with_the_rank_and_the_likeliest(sample, vocab, step):
    logits = noise(vocab, step=step)
    cases = [(int(logits.argmax()), 0), (int(logits.argmin()), 1), (vocab - 1, 20), (3, 600)]
    results = sample(logits, [Rules(forced=token, top_logprobs=top) for token, top in cases])
    for (token, top), drawn in zip(cases, results, strict=True):
        assert drawn.token_id == token
        assert_scores(drawn.scores, logits, token, top)


def adjusted_rules(vocab, seed, **more):
    rng = np.random.default_rng(seed)
    likely = best_first(noise(vocab, seed))[:30]

    def some():
        return rng.choice(likely, 6, replace=False).tolist()

    return Rules(
        bias=table(vocab, 0, {token: rng.normal() for token in some()}),
        repetition=1.5,
        factors=table(vocab, 1, dict.fromkeys([*some(), *range(0, vocab, 3)], 1.5)),
        penalties=table(vocab, 0, dict.fromkeys(some(), 0.7)),
        banned=some(),
        allowed=np.packbits(rng.random(vocab + 32) < 0.7, bitorder="little"),
        put_off=some(),
        randomness=uniforms(seed, 0, 0),
        **{"top_logprobs": 12, "raw_logprobs": False} | more,
    )


@pytest.mark.parametrize("more", [{}, {"scale": 0.7}, {"scale": 0.7, "top_k": 9, "raw_logprobs": True}])
def test_biases_penalties_and_masks_act_as_on_the_host(sample, vocab, more):
    rows = np.stack([noise(vocab, seed) for seed in range(2)])
    for seed, drawn in enumerate(sample(rows, [adjusted_rules(vocab, seed, **more) for seed in range(2)])):
        token, scores, _ = host.choose(rows[seed].copy(), adjusted_rules(vocab, seed, **more))
        assert (drawn.token_id, drawn.scores.rank, drawn.scores.top_ids) == (token, scores.rank, scores.top_ids)
        assert list(drawn.scores.top_logprobs) == pytest.approx(list(scores.top_logprobs), abs=2e-5)


def test_a_table_is_sent_once_and_then_only_its_changes(sample, device, monkeypatch):
    logits, penalties = np.zeros(RAGGED, np.float32), table(RAGGED, 0, dict.fromkeys(range(3000), 1))
    assert sample(logits, [Rules(penalties=penalties)])[0].token_id == 3000
    sizes, copy = [], device.main.copy
    monkeypatch.setattr(device.main, "copy", lambda target, source: (sizes.append(source.size), copy(target, source)))
    penalties.set(3000, 1)
    assert sample(logits, [Rules(penalties=penalties)])[0].token_id == 3001
    assert sum(sizes) - logits.nbytes < 400


def test_a_row_gives_the_same_bits_alone_and_among_any_others(sample, vocab):
    kinds = [
        {},
        {"scale": 1, "top_p": 0.6},
        {"scale": 1, "top_k": 25, "top_p": 0.9},
        {"forced": 3, "raw_logprobs": True},
    ]
    rows = np.stack([noise(vocab, seed) for seed in range(len(kinds))])

    def rules():
        return [adjusted_rules(vocab, seed, **kind) for seed, kind in enumerate(kinds)]

    alone = [sample(row, [each])[0] for row, each in zip(rows, rules(), strict=True)]
    assert sample(rows[::-1], rules()[::-1]) == alone[::-1]


def test_a_bad_row_fails_alone_and_still_leaves_a_token_for_the_next_step(ops, device):
    def failing(logits):
        raise CleaveError("The processor failed.")

    rows = np.stack([noise(SMALL, seed) for seed in range(6)])
    rows[0], rows[1, 7] = np.nan, np.inf
    hot = Rules(scale=1, top_p=0.5, top_logprobs=2, raw_logprobs=False)
    rules = [
        replace(hot, randomness=iter([0.5]), top_k=3),
        replace(hot, randomness=iter([0.5])),
        replace(hot, randomness=iter([0.5]), allowed=np.zeros(64, np.uint8), blamed="bad_words"),
        Rules(processors=[failing], top_logprobs=1),
        Rules(replaced=[9, int(rows[4].argmax())], replacement=11),
        Rules(replaced=[9], replacement=11),
    ]
    device.main.copy(ops.drawn, device.upload(np.full(8, -5, np.int32)))

    asks = [Ask(row, each, slot=6 - row) for row, each in enumerate(rules)]
    results = ops.sampler(SMALL).begin(ops.tensors.from_numpy(rows), asks)()

    assert [type(result) for result in results[:4]] == [CleaveError, CleaveError, InvalidRequest, CleaveError]
    assert results[2].param == "bad_words"
    assert results[4:] == [(11, None, True), (rows[5].argmax(), None, False)]
    drawn = device.download(ops.drawn, np.int32)[:8].tolist()
    assert drawn[:3] == [-5, rows[5].argmax(), 11] and drawn[7] == -5
    assert all(0 <= token < SMALL for token in drawn[3:7])


def test_an_ending_is_put_off_unless_a_mask_or_a_processor_leaves_nothing_else(sample):
    def only_seven(logits):
        logits[np.arange(SMALL) != 7] = -np.inf

    logits = np.zeros(SMALL, np.float32)
    logits[[7, 8]] = 2, 1
    seven = np.packbits((np.arange(512) == 7) | (np.arange(512) >= SMALL), bitorder="little")
    rules = [Rules(put_off=[7]), Rules(put_off=[7], allowed=seven), Rules(put_off=[7], processors=[only_seven])]
    assert [drawn.token_id for drawn in sample(logits, rules)] == [8, 7, 7]


def test_a_token_outside_the_vocabulary_reaches_no_kernel(sample):
    rules = [Rules(forced=SMALL, top_logprobs=1), Rules(banned=[8 * SMALL]), Rules(forced=SMALL - 1)]
    *refused, last = sample(noise(SMALL), rules)
    assert [type(error) for error in refused] == [IndexError] * 2 and last.token_id == SMALL - 1
