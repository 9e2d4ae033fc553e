"""`cleave serve --device gpu`, as a client of the OpenAI SDK sees it."""

import os
import signal

import psutil
import pytest

from cleave.resources.builds import interpreting
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster, until
from tests.models.agreement import reference

EXPECTED = reference("families")
ROUNDING = 0.06  # of a logprob, by bfloat16 activations
# A reply must still be running when its worker is killed, and a GPU makes thousands of tokens a second.
LONG = 8 if interpreting() else 1500


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
    flags = ["--device", "gpu", "--threads", 1, "--local-prefill-tokens", 0, "--gpu-memory-utilization", 0.4]
    flags += ["--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--speculative-tokens", 0]
    with Cluster(*flags, "--kv-cache-memory-bytes", "2MiB", model=model) as running:
        yield running


def complete(cluster, prompt, tokens, **options):
    extras = {"return_token_ids": True, "ignore_eos": True}
    return cluster.client.completions.create(
        model=cluster.model, prompt=prompt, max_tokens=tokens, logprobs=0, extra_body=extras, **options
    )


def test_a_handed_over_prompt_gets_the_tokens_of_transformers(cluster):
    prompt, case = EXPECTED["prompts"][1], EXPECTED["llama"][1]
    (choice,) = complete(cluster, prompt, 4, temperature=0).choices
    assert choice.completion_token_ids == case["tokens"][:4]
    assert choice.logprobs.token_logprobs == pytest.approx(case["logprobs"][:4], abs=ROUNDING)
    until(lambda: cluster.members("decode")[0]["blocks_received"])


def test_only_workers_load_a_tensor_library_or_triton(cluster):
    roles = {member["pid"]: member["role"] for member in cluster.members()} | {cluster.process.pid: "serve"}
    for pid, role in roles.items():
        paths = {region.path for region in psutil.Process(pid).memory_maps()}
        loaded = {name for name in ("paddle", "torch", "triton") if any(f"/{name}/" in path for path in paths)}
        assert loaded in ([{"paddle", "triton"}, {"torch", "triton"}] if role in ("prefill", "decode") else [set()])


def test_the_log_says_where_workers_run_and_what_has_no_effect(cluster):
    assert "--threads is accepted but has no effect on a GPU" in cluster.log
    assert interpreting() or "A decode worker gets" in cluster.log


@pytest.mark.parametrize("role", ["decode"] if interpreting() else ["decode", "prefill"])
def test_a_reply_is_the_same_when_a_worker_is_killed(cluster, role):
    def reply(prompt, midway=lambda: None):
        tokens, logprobs = [], []
        for at, chunk in enumerate(complete(cluster, prompt, LONG, seed=5, stream=True)):
            if at == 1:
                midway()
            tokens += chunk.choices[0].completion_token_ids
            logprobs += chunk.choices[0].logprobs.token_logprobs if chunk.choices[0].logprobs else []
        return tokens, logprobs

    prompt, (victim,) = list(range(100, 120)), cluster.members(role)
    undisturbed, resumes = reply(prompt), cluster.log.count("Placing ")
    assert len(undisturbed[0]) == len(undisturbed[1]) == LONG
    assert reply(prompt, lambda: os.kill(victim["pid"], signal.SIGKILL)) == undisturbed
    if role == "decode":
        assert cluster.log.count("Placing ") > resumes
    else:  # its replacement hands over from a new pool
        until(lambda: [member for member in cluster.members(role) if member["pid"] != victim["pid"]])
        until(cluster.healthy)
        complete(cluster, list(range(200, 240)), 1)
        until(lambda: cluster.members(role)[0]["blocks_sent"])
