"""`cleave.LLM` with several ranks: the same results, and no process left behind."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cleave import LLM, SamplingParams
from cleave.engine.ranks import followers
from cleave.errors import CleaveError, StartupError
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import until
from tests.drawings import pattern
from tests.vision_cases import openai_messages
from tests.vision_checkpoints import tiny_vision_checkpoint

SAMPLED = SamplingParams(n=3, seed=7, temperature=1, max_tokens=12, ignore_eos=True, logprobs=2)
TEXT = "The ranks of a group give the very bits of one rank."


def ranks():
    return [child for child in psutil.Process().children() if "cleave.engine.ranks.follower" in child.cmdline()]


@pytest.fixture(autouse=True)
def nothing_left():
    before = set(psutil.Process().children())
    yield
    until(lambda: set(psutil.Process().children()) <= before, 10)


def results(llm):
    seen = llm.chat(openai_messages([pattern(112, 84, 3), "Hello"]), SAMPLED)
    scored = llm.generate([TEXT, TEXT * 6], SamplingParams(max_tokens=4, temperature=0, prompt_logprobs=1))
    return [(result.outputs, result.prompt_logprobs) for result in (*seen, *scored)], llm.embed([TEXT])


def test_group_gives_the_results_of_one_rank_over_loopback_until_a_rank_dies(tmp_path):
    folder = tiny_vision_checkpoint("ernie-vl-paddle", tmp_path)
    with LLM(folder) as alone:
        expected = results(alone)
    environment, sockets = dict(os.environ), set(psutil.Process().net_connections("tcp"))
    with LLM(folder, tensor_parallel_size=2, enable_expert_parallel=True, max_num_batched_tokens=32) as llm:
        assert results(llm) == expected
        assert dict(os.environ) == environment

        (follower,) = ranks()
        opened = {*psutil.Process().net_connections("tcp"), *follower.net_connections("tcp")} - sockets
        assert {each.laddr.ip for each in opened} <= {"127.0.0.1", "::1"}
        assert {each.status for each in opened} == {psutil.CONN_ESTABLISHED}

        follower.kill()
        for _ in range(2):
            with pytest.raises(CleaveError, match="Rank 1 was ended by signal 9"):
                llm.generate(TEXT, SAMPLED)


@pytest.mark.chaos
def test_frozen_rank_fails_the_call_and_is_ended(tmp_path):
    with LLM(tiny_checkpoint("llama", tmp_path), tensor_parallel_size=4) as llm:
        ranks()[0].send_signal(signal.SIGSTOP)
        with pytest.raises(CleaveError, match=r"Rank \d has not answered for 5 s"):
            llm.generate(TEXT, SAMPLED)
        assert not ranks()


@pytest.mark.chaos
def test_ranks_end_when_their_model_is_dropped(tmp_path):
    llm = LLM(tiny_checkpoint("llama", tmp_path), tensor_parallel_size=2)
    (follower,) = ranks()
    del llm
    gc.collect()
    until(lambda: not follower.is_running(), 10)


@pytest.mark.chaos
def test_groups_are_made_in_two_threads_at_once(tmp_path):
    def reply(_):
        with LLM(folder, tensor_parallel_size=2) as llm:
            return llm.generate(TEXT, SAMPLED)[0].outputs

    folder = tiny_checkpoint("llama", tmp_path)
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(reply, range(2))
    assert first == second and "GLOO_SOCKET_IFNAME" not in os.environ


@pytest.mark.chaos
def test_start_that_fails_after_the_ranks_have_loaded_leaves_none(tmp_path):
    with pytest.raises(StartupError) as kept:  # as a notebook keeps it, with all that its frames refer to
        LLM(tiny_checkpoint("llama", tmp_path), tensor_parallel_size=2, logits_processors=["nowhere:Nothing"])
    assert "nowhere" in kept.value.message and not ranks()


def test_rank_that_dies_before_the_group_forms_fails_the_start(tmp_path, monkeypatch):
    def kill_and_join(*arguments):
        until(ranks)[0].kill()
        return join(*arguments)

    join = followers.join_group
    monkeypatch.setattr(followers, "join_group", kill_and_join)
    with pytest.raises(StartupError, match="Rank 1 was ended by signal 9"):
        LLM(tiny_checkpoint("llama", tmp_path), tensor_parallel_size=2)


def test_rank_that_cannot_start_says_why(tmp_path, monkeypatch):
    def spoil_and_connect(self):
        (tmp_path / "config.json").unlink()  # rank 0 has read it
        return connect(self)

    connect = followers.Followers.connect
    monkeypatch.setattr(followers.Followers, "connect", spoil_and_connect)
    with pytest.raises(StartupError, match=r"Rank 1 failed: .* has no config\.json"):
        LLM(tiny_checkpoint("llama", tmp_path), tensor_parallel_size=2)


@pytest.mark.chaos
def test_fewer_experts_than_ranks_are_refused(tmp_path):
    folder = tiny_checkpoint("granitemoe", tmp_path, num_local_experts=1, num_experts_per_tok=1)
    with pytest.raises(StartupError, match="cannot deal 1 experts out to 2 ranks"):
        LLM(folder, tensor_parallel_size=2, enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("family", "fields", "size", "message"),
    [
        ("llama", {}, 3, "size of 3 does not split this model's 4 attention heads and 2 KV heads.*: 1, 2, 4\\."),
        ("llama", {}, 8, "size of 8 does not split"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "These sizes do: 1, 3, 6\\."),
        ("bert", {}, 2, "An encoder runs on one device"),
    ],
)
def test_size_that_does_not_fit_the_model_is_refused(family, fields, size, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        LLM(tiny_checkpoint(family, tmp_path, **fields), tensor_parallel_size=size)
