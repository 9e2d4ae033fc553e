"""Who runs when, and who gives way. No model is involved."""

from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.engine.prompt import PromptSequence
from cleave.engine.scheduler import Scheduler
from cleave.engine.sequence import Sequence
from cleave.engine.speculation.prompt_lookup import PromptLookup
from cleave.kv.manager import KVCacheManager
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job
from tests.engine.jobs import tokens


class Paused(Sequence):
    runnable = False


class Bench:
    """Plays the engine. In place of KV a block holds its tokens, so a block that is wrongly shared or reused shows."""

    def __init__(self, blocks, **flags):
        self.memory = [[None] * 16 for _ in range(blocks)]
        settings, layout = Settings(**flags), SimpleNamespace(block_size=16)
        memory = SimpleNamespace(blocks=blocks, layout=layout, copy_block=self._copy, mark=lambda: None)
        self.kv = KVCacheManager(memory, prefix_caching=settings.enable_prefix_caching)
        self.scheduler = Scheduler(settings, self.kv, PromptLookup(), 0)
        self.lengths = {}
        self._requests = count()

    def add(self, prompt, new_tokens=1, priority=0, caller="a", request=None, pinned=False, paused=False):
        job = Job(token_ids=prompt, priority=priority, caller=caller, request_id=request or str(next(self._requests)))
        sequence = (Paused if paused else Sequence)(job, list(prompt))
        sequence.preemptible = not pinned
        self.lengths[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.lengths.pop(sequence, None)
        self.scheduler.remove(sequence)

    def step(self):
        """The rows that each sequence got."""
        self.scheduler.admit()
        chunks = self.scheduler.schedule()
        self.scheduler.launched(chunks)
        for chunk in chunks:
            for position, token in enumerate(chunk.token_ids, chunk.start):
                self.memory[chunk.sequence.blocks[position // 16]][position % 16] = token
        for chunk in chunks:
            sequence = chunk.sequence
            seen = [token for block in sequence.blocks for token in self.memory[block]]
            assert seen[: chunk.stop] == sequence.token_ids[: chunk.stop]
            if chunk.stop == len(sequence.token_ids):
                sequence.token_ids.append(sum(sequence.token_ids) % 499)
            self.scheduler.collected([chunk])
            if len(sequence.token_ids) == self.lengths.get(sequence):
                self.remove(sequence)
        return {chunk.sequence: len(chunk.token_ids) for chunk in chunks}

    def _copy(self, source, target):
        self.memory[target] = list(self.memory[source])


def test_streams_get_their_token_before_a_prompt_gets_its_chunk():
    bench = Bench(64, max_num_batched_tokens=32)
    stream = bench.add(tokens(4), 50)
    bench.step()
    prompt = bench.add(tokens(70))
    assert [bench.step() for _ in range(3)] == [{stream: 1, prompt: rows} for rows in (31, 31, 8)]


def test_a_short_prompt_passes_a_long_one():
    bench = Bench(64, max_num_batched_tokens=32)
    long = bench.add(tokens(500))
    bench.step()
    short = bench.add(tokens(20))
    assert [bench.step(), bench.step()] == [{short: 20}, {long: 32}]


def test_short_prompts_without_end_do_not_starve_a_long_one():
    bench = Bench(64, max_num_batched_tokens=32)
    long = bench.add(tokens(400))
    for seed in range(20):
        bench.add(tokens(40, seed))
        bench.step()
    assert long.computed >= 10 * 8


def test_a_free_slot_goes_to_the_lowest_priority_number_and_then_to_the_oldest():
    bench = Bench(64, max_num_seqs=1)
    late, first, second = (bench.add(tokens(4, seed), priority=number) for seed, number in enumerate([1, -1, -1]))
    assert [bench.step() for _ in range(3)] == [{first: 4}, {second: 4}, {late: 4}]


def test_a_prompt_starts_only_when_all_of_it_fits():
    bench = Bench(10, max_num_batched_tokens=50)
    first, second = bench.add(tokens(100, 1)), bench.add(tokens(100, 2))
    assert [bench.step() for _ in range(3)] == [{first: 50}, {first: 50}, {second: 50}]


def test_a_cached_prefix_is_not_computed_but_the_last_token_always_is():
    bench = Bench(64)
    prompt = tokens(64)
    bench.add(prompt)
    bench.step()
    same, longer = bench.add(prompt), bench.add([*prompt, 1, 2])
    assert bench.step() == {same: 16, longer: 2}


def test_without_prefix_caching_everything_is_computed():
    bench = Bench(64, enable_prefix_caching=False)
    for _ in range(2):
        sequence = bench.add(tokens(64))
        assert bench.step() == {sequence: 64}


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    bench = Bench(64, max_num_batched_tokens=64)
    sequences = [bench.add(tokens(128) + tokens(8, seed)) for seed in range(3)]
    assert [bench.step() for _ in range(3)] == [{sequences[0]: 64}, {sequences[0]: 64}, dict.fromkeys(sequences, 8)]


def test_a_full_pool_preempts_the_youngest():
    bench = Bench(4)
    old, young = bench.add(tokens(16, 1), 40), bench.add(tokens(16, 2), 40)
    steps = [bench.step() for _ in range(40)]
    assert all(old in step for step in steps) and young not in steps[-1]
    assert young.preempted and bench.scheduler.preemptions == 1


def test_an_urgent_prompt_takes_the_blocks_of_a_less_urgent_stream():
    bench = Bench(4)
    stream = bench.add(tokens(40), 20)
    bench.step()
    urgent = bench.add(tokens(40, 1), priority=-1)
    assert bench.step() == {urgent: 40} and stream.preempted


def test_a_stream_waits_for_a_pinned_one_behind_it_and_then_preempts_it():
    bench = Bench(4)
    stream, pinned = bench.add(tokens(16), 30), bench.add(tokens(32))
    bench.scheduler.admit()
    blocks = bench.kv.pin(pinned, 2)
    assert [bench.step() for _ in range(18)][-2:] == [{stream: 1}, {}]
    assert bench.scheduler.preemptions == 0
    bench.kv.unpin(blocks, 0)
    assert bench.step() == {stream: 1} and pinned.preempted


def test_forks_share_the_full_blocks_of_their_parent():
    bench = Bench(64, max_num_seqs=3, enable_prefix_caching=False)
    bench.scheduler.add(parent := PromptSequence(Job(), tokens(40), scored=False))
    forks = [bench.add(tokens(40), 5) for _ in range(3)]
    for fork in forks:
        fork.parent = parent
    assert [bench.step(), bench.step()] == [{parent: 39}, dict.fromkeys(forks, 1)]
    assert bench.kv.load().blocks_held == 3 + 3


@pytest.mark.parametrize(("caller", "priority"), [("a", 0), ("b", 9)])
def test_a_short_prompt_passes_a_request_of_many_shorter_ones(caller, priority):
    bench = Bench(256, max_num_batched_tokens=32)
    for seed in range(50):
        bench.add(tokens(10, seed), request="many")
    bench.step(), bench.step()
    short = bench.add(tokens(20, 99), caller=caller, priority=priority)
    assert bench.step() == {short: 20}


def test_callers_get_equal_prompt_tokens_whatever_their_prompts_and_priorities():
    bench, served = Bench(512, max_num_batched_tokens=32), Counter()
    bench.add(tokens(2000), caller="one long", priority=9)
    for seed in range(60):
        bench.add(tokens(30, seed + 1), caller="many short", priority=-9)
    for _ in range(60):
        for sequence, rows in bench.step().items():
            served[sequence.caller] += rows
    assert abs(served["one long"] - served["many short"]) <= 64 and served.total() == 60 * 32


@pytest.mark.parametrize(("lengths", "flags"), [([256] * 12, {}), ([40] * 12, {"max_num_seqs": 8})])
def test_prompts_that_cannot_be_preempted_leave_blocks_and_a_slot_to_a_newcomer(lengths, flags):
    bench = Bench(67, max_num_batched_tokens=32, **flags)
    for seed, length in enumerate(lengths):
        bench.add(tokens(length, seed), request="long", pinned=True, paused=True)
    bench.step()
    short = bench.add(tokens(20, 99), pinned=True)
    assert bench.step() == {short: 20}


@pytest.mark.parametrize("caller", ["a", "b"])
def test_a_request_that_fills_the_pool_gives_blocks_to_a_newcomer(caller):
    bench = Bench(16)
    heavy = [bench.add(tokens(40, seed), 50, request="heavy") for seed in range(4)]
    for _ in range(12):
        bench.step()
    short = bench.add(tokens(20, 99), caller=caller)
    assert bench.step()[short] == 20 and not heavy[0].preempted


def test_priority_takes_no_blocks_from_another_caller():
    bench = Bench(4)
    stream = bench.add(tokens(40), 20)
    bench.step()
    bench.add(tokens(40, 1), priority=-1, caller="b")
    assert bench.step() == {stream: 1}


def test_small_prompts_pass_one_that_does_not_fit_but_not_for_ever():
    bench = Bench(16)
    bench.add(tokens(100), 50)
    bench.step()
    bench.add(tokens(200, 1))
    passed = 0
    while (small := bench.add(tokens(20, 2 + passed))) in bench.step():
        passed += 1
    assert passed == 200 // 20 and not small.admitted


def test_two_requests_with_forks_do_not_take_a_tight_pool_from_each_other_for_ever():
    bench, parents = Bench(65, enable_prefix_caching=False), {}
    for caller, prompt, replayed in (("a", tokens(540, 1), tokens(320, 3)), ("b", tokens(490, 2), [])):
        job = Job(token_ids=prompt, caller=caller, request_id="r")
        bench.scheduler.add(parent := PromptSequence(job, prompt, scored=False))
        parents[parent] = [bench.add(prompt + replayed, 20, caller=caller, request="r") for _ in range(2)]
        for fork in parents[parent]:
            fork.parent = parent
    for _ in range(200):
        bench.step()
        for parent, forks in parents.items():
            if all(fork.admitted or fork.preempted or fork not in bench.lengths for fork in forks):
                bench.scheduler.remove(parent)
                for fork in forks:
                    fork.parent = None
    assert not bench.lengths


owners = st.tuples(st.integers(-1, 1), st.sampled_from("aab"), st.sampled_from([None, "x", "y"]))
arrivals = st.tuples(st.integers(0, 2), st.integers(1, 60), st.integers(1, 36), owners)


@settings(max_examples=150)
@given(
    events=st.lists(arrivals | st.integers(0, 20) | st.none(), min_size=10, max_size=40),
    blocks=st.integers(6, 20),
    slots=st.integers(1, 6),
    budget=st.sampled_from([1, 3, 17, 64]),
    caching=st.booleans(),
)
def test_any_traffic_ends_within_its_limits_with_sound_blocks_and_none_held(events, blocks, slots, budget, caching):
    bench = Bench(blocks, max_num_seqs=slots, max_num_batched_tokens=budget, enable_prefix_caching=caching)
    for event in events:
        if isinstance(event, tuple):
            topic, length, new_tokens, (priority, caller, request) = event
            bench.add(tokens(60, topic)[:length], new_tokens, priority, caller, request and f"{request}{priority}")
        elif event is None and bench.lengths:
            bench.remove(list(bench.lengths)[len(bench.lengths) // 2])
        for _ in range(event if isinstance(event, int) else 0):
            rows = bench.step()
            assert len(rows) <= slots and sum(rows.values()) <= budget
    for _ in range(20_000):
        assert not bench.lengths or bench.step()
        if not bench.lengths:
            break
    assert bench.kv.load().blocks_held == 0 and not bench.scheduler.waiting and not bench.scheduler.running
