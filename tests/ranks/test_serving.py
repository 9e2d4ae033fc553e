"""Clusters whose workers are groups give the replies of one rank, whichever rank is lost on the way."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cleave import LLM, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster, until
from tests.engine.jobs import tokens
from tests.models.vision.gate import HELD_AT

SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 2 * HELD_AT, "logprobs": 0}
KILL, STOP = signal.SIGKILL, signal.SIGSTOP


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint("ernie4_5_moe", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def alone(folder):
    def reply(prompt):
        (output,) = llm.generate([prompt], SamplingParams(ignore_eos=True, **SAMPLED))[0].outputs
        return [entry.logprob for entry in output.logprobs]

    with LLM(folder) as llm:
        yield reply


def serve(folder, *flags):
    gated = "--logits-processors", "tests.models.vision.gate:Gate"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    return Cluster(*gated, *flags, model=folder, env={"PYTHONPATH": path})


@pytest.fixture(scope="module")
def wide_prefill(folder):
    with serve(folder, "--prefill-tensor-parallel-size", 2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def wide_decode(folder):
    with serve(folder, "--decode-tensor-parallel-size", 2, "--enable-expert-parallel") as cluster:
        yield cluster


def stream(cluster, prompt, gate=""):
    """Each token's logprob."""
    extra = {"ignore_eos": True, "logits_processors_args": {"gate": str(gate)}}
    create = cluster.client.completions.create
    for chunk in create(model=cluster.model, prompt=prompt, stream=True, extra_body=extra, **SAMPLED):
        yield from chunk.choices[0].logprobs.token_logprobs if chunk.choices[0].logprobs else ()


def member(cluster, role):
    def ready():
        return [each for each in cluster.members(role) if each["state"] == "ready" and psutil.pid_exists(each["pid"])]

    (found,) = until(ready, what=lambda: cluster.log)
    return found


def ranks(cluster, role):
    leader = psutil.Process(member(cluster, role)["pid"])
    return [leader, *leader.children()]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_hands_off(cluster, alone, sizes):
    assert [len(ranks(cluster, role)) for role in ("prefill", "decode")] == sizes
    prompts = [tokens(length) for length in (70, 300)]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda prompt: list(stream(cluster, prompt)), prompts)) == list(map(alone, prompts))
    cluster.wait_idle()
    assert member(cluster, "decode")["blocks_received"] == 5 + 19


def test_prefill_of_two_ranks_transfers_to_decode_of_one(wide_prefill, alone):
    assert_hands_off(wide_prefill, alone, [2, 1])


@pytest.mark.chaos
def test_prefill_of_one_rank_transfers_to_decode_of_two(wide_decode, alone):
    assert_hands_off(wide_decode, alone, [1, 2])


@pytest.mark.chaos
@pytest.mark.parametrize(("prefill", "decode", "transport"), [(2, 4, "auto"), (4, 2, "frames")])
def test_kv_transfer_regroups_replicated_heads_and_a_stop_leaves_no_rank(folder, alone, prefill, decode, transport):
    flags = "--tensor-parallel-size", prefill, "--decode-tensor-parallel-size", decode, "--kv-transport", transport
    with serve(folder, *flags) as cluster:
        assert_hands_off(cluster, alone, [prefill, decode])
        processes = ranks(cluster, "prefill") + ranks(cluster, "decode")
    assert all(map(gone, processes))


@pytest.mark.chaos
@pytest.mark.parametrize(("rank", "number"), [(1, KILL), (0, KILL), (1, STOP), (0, STOP)])
def test_stream_resumes_with_the_same_bits_when_a_rank_is_lost(wide_decode, alone, rank, number, tmp_path):
    prompt, gate, received = tokens(50, seed=rank + number), tmp_path / "gate", []
    processes = ranks(wide_decode, "decode")
    gate.touch()
    for logprob in stream(wide_decode, prompt, gate):
        received.append(logprob)
        if len(received) == HELD_AT // 2:
            processes[rank].send_signal(number)
            if rank:  # rank 0 goes on into its next exchange
                gate.unlink()
            until(lambda: all(map(gone, processes)), 20)
            gate.unlink(missing_ok=True)
    assert received == alone(prompt)
    wide_decode.wait_idle()


@pytest.mark.chaos
def test_reply_is_unchanged_when_a_rank_of_prefill_freezes_under_its_prompt(wide_prefill, alone):
    prompt, processes = tokens(200), ranks(wide_prefill, "prefill")
    processes[1].send_signal(STOP)
    assert list(stream(wide_prefill, prompt)) == alone(prompt)
    until(lambda: all(map(gone, processes)), 20)
    assert "Rank 1 has not answered" in wide_prefill.log
    assert len(ranks(wide_prefill, "prefill")) == 2


@pytest.mark.chaos
def test_frozen_follower_ends_with_its_killed_leader(wide_prefill):
    leader, follower = ranks(wide_prefill, "prefill")
    follower.send_signal(STOP)
    leader.kill()
    until(lambda: gone(follower), 20)
