"""Choices share what does not differ among them, though each comes with its own copy of the job."""

import tracemalloc
import weakref

import numpy as np
import pytest

from cleave.engine.choice import ChoiceSequence
from cleave.v1.job_pb2 import Choice, Job
from tests.engine.sampling.scripted import DEFAULTS, END

VOCABULARY = 50_000
HEAVY = {
    "bad_words": {"banned": [{"ids": range(start, start + 1 + start % 9)} for start in range(1000, 9192)]},
    "logit_bias": {"sampling": DEFAULTS | {"logit_bias": dict.fromkeys(range(1000, 5000), 1)}},
    "stop_token_ids": {"sampling": DEFAULTS | {"stop_token_ids": range(1000, 41_000), "min_tokens": 9}},
}


def open_choice(sampler, job, index):
    choice = Choice(index=index)
    sequence = ChoiceSequence(choice, sampler.open(job, None, choice))
    sequence.rules(0, VOCABULARY)
    return sequence


def bytes_of_each_further_choice(sampler, jobs):
    choices = [open_choice(sampler, jobs[0], 0)]
    tracemalloc.start()
    choices += [open_choice(sampler, job, index) for index, job in enumerate(jobs[1:])]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / (len(choices) - 1)


@pytest.mark.parametrize("field", HEAVY)
def test_a_requests_lists_are_built_once_for_all_its_prompts(rig, field):
    fields = {"sampling": DEFAULTS} | HEAVY[field]
    jobs = [Job(token_ids=[10, index], prompt_index=index, end_token_ids=[END], **fields) for index in range(8)]
    assert bytes_of_each_further_choice(rig.sampler, jobs) < 20_000


@pytest.mark.parametrize("field", HEAVY)
def test_choices_keep_one_job_and_that_without_the_lists(rig, field):
    fields = {"token_ids": [10], "request_id": "r", "sampling": DEFAULTS} | HEAVY[field]
    first, second = (open_choice(rig.sampler, Job(**fields), index) for index in range(2))
    assert first.job is second.job and first.job.request_id == "r" and first.job.ByteSize() < 100


def test_a_prompt_costs_a_further_choice_one_pointer_a_token(rig):
    jobs = [Job(token_ids=range(1000, 31_000), sampling=DEFAULTS) for _ in range(8)]
    assert bytes_of_each_further_choice(rig.sampler, jobs) < 10 * 30_000


def test_requests_that_differ_share_nothing_and_leave_nothing(rig):
    model, first = rig.always({10: 3, 11: 2, 12: 1}), weakref.ref(rig.sampler.jobs.of(Job(banned=[{"ids": [7]}])).lists)
    cases = [
        ({"banned": [{"ids": [10]}, {"ids": [11]}]}, [12, 12]),
        ({"banned": [{"ids": [10, 11]}]}, [10, 10]),
        ({"logit_bias": {11: 2}}, [11, 11]),
        ({"logit_bias": {11: 0.5}}, [10, 10]),
        ({"stop_token_ids": [10]}, [10]),
        ({"stop_token_ids": [11]}, [10, 10]),
    ]
    alive = [rig.open(**fields) for fields, _ in cases]
    assert [rig.ids(model, max_tokens=2, **fields) for fields, _ in cases] == [ids for _, ids in cases]
    assert alive and first() is None


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_tokens_that_would_complete_a_run_are_banned(rig, seed):
    random = np.random.default_rng(seed)
    runs = [random.integers(10, 14, random.integers(1, 6)).tolist() for _ in range(30)]
    reply = random.integers(10, 14, 40).tolist()
    for stop in range(len(reply)):
        state = rig.open(banned=[{"ids": run} for run in runs], replay=reply[:stop]).state
        expected = {run[-1] for run in runs if len(run) <= stop + 1 and reply[stop + 1 - len(run) : stop] == run[:-1]}
        assert set(state.rules(rig.tokenizer.vocab_size).banned) == expected
