"""When tokens are guessed, and which."""

import numpy as np

from cleave.engine.drafts import Drafter


def test_nothing_is_guessed_without_a_repeat():
    assert Drafter(list(range(100))).propose(7) == []


def test_guesses_follow_the_repeated_passage_and_grow_as_it_holds():
    token_ids = [*range(100), 10, 11, 12]
    drafter = Drafter(token_ids)
    assert drafter.propose(7) == []
    token_ids.append(13)
    assert drafter.propose(7) == [14, 15]
    token_ids += range(14, 30)
    assert drafter.propose(7) == list(range(30, 37))
    assert drafter.propose(0) == []
    token_ids.append(500)
    assert drafter.propose(7) == []


def test_a_loop_is_guessed_past_the_end_of_the_text():
    assert Drafter([1, 2] * 10).propose(5) == [1, 2, 1, 2, 1]


def test_text_full_of_false_repeats_is_soon_left_alone():
    token_ids, wasted = [], 0
    drafter = Drafter(token_ids)
    for token in np.random.default_rng(0).integers(0, 4, 2000).tolist():
        if guesses := drafter.propose(7):
            drafter.judge(guesses[0] == token)
            wasted += len(guesses)
        token_ids.append(token)
    assert 0 < wasted < 40
