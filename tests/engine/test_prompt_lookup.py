"""When draft tokens are proposed, and which."""

import tracemalloc

import numpy as np

from cleave.engine.speculation.prompt_lookup import PassageFollower


def test_nothing_is_proposed_without_a_repeat():
    assert PassageFollower(list(range(100))).propose(7) == []


def test_draft_tokens_follow_the_repeated_passage_and_grow_as_it_holds():
    token_ids = [*range(100), 10]
    follower = PassageFollower(token_ids)
    assert follower.propose(7) == []
    token_ids += [11, 12]
    assert follower.propose(7) == [13]
    token_ids += range(13, 30)
    assert follower.propose(7) == list(range(30, 37))
    assert follower.propose(0) == []
    token_ids.append(500)
    assert follower.propose(7) == []


def test_the_longest_match_wins_over_the_latest():
    assert PassageFollower([*range(10), 7, 77, *range(100, 200), 5, 6, 7]).propose(1) == [8]


def test_a_loop_is_proposed_past_the_end_of_the_text():
    assert PassageFollower([1, 2] * 10).propose(5) == [1, 2, 1, 2, 1]


def test_text_full_of_false_repeats_is_soon_left_alone():
    token_ids, rows = [], 0
    follower = PassageFollower(token_ids)
    for token in np.random.default_rng(0).integers(0, 8, 2000).tolist():
        rows += len(follower.propose(7))
        token_ids.append(token)
    assert 0 < rows < 100


def test_a_long_prompt_is_taken_in_over_many_steps_in_bounded_memory():
    token_ids = [*range(200_000), 180_000, 180_001, 180_002]
    follower, right = PassageFollower(token_ids), []
    tracemalloc.start()
    for token_id in range(180_003, 180_043):
        right.append(follower.propose(1) == [token_id])
        token_ids.append(token_id)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not any(right[:10]) and all(right[-10:])
    assert peak < 1 << 20


def test_draft_tokens_stay_right_as_the_window_slides():
    token_ids = list(range(1000))
    follower = PassageFollower(token_ids)
    while len(token_ids) < 50_000:
        token_ids += range(len(token_ids), len(token_ids) + 700)
        assert follower.propose(7) == []
    token_ids += range(30_000, 30_020)
    assert follower.propose(3) == [30_020, 30_021, 30_022]
