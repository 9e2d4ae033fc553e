"""KV on disk outlives a cluster or a `cleave.LLM`, and changes no bit of a reply."""

import gc
import os
import subprocess
import sys
import threading

import pytest

from cleave import LLM, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster, until
from tests.engine.jobs import tokens

PROMPT = tokens(4096)
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 20, "logprobs": 2}
ALL_BUT_THE_LAST_BLOCK = 4080


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=4200)


def complete(cluster, key="one"):
    reply = cluster.client.with_options(api_key=key).completions.create(
        model=cluster.model, prompt=PROMPT, extra_body={"ignore_eos": True, "return_token_ids": True}, **SAMPLED
    )
    return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens


def generate(llm, prompt=PROMPT):
    (result,) = llm.generate([prompt], SamplingParams(ignore_eos=True, **SAMPLED))
    return result.outputs[0], result.num_cached_tokens


def test_a_restarted_cluster_of_another_parallel_size_reads_each_keys_own_prompts(model, tmp_path):
    flags = ["--api-key", "one", "--api-key", "two", "--kv-disk-dir", tmp_path]
    with Cluster(*flags, model=model) as cluster:
        computed, cached = complete(cluster)
        assert cached == 0
    with Cluster(*flags, "--decode-tensor-parallel-size", 2, model=model) as cluster:
        assert complete(cluster) == (computed, ALL_BUT_THE_LAST_BLOCK)
        assert complete(cluster, "two") == (computed, 0)
        cluster.wait_idle()


def test_an_llm_reads_what_an_earlier_one_left_up_to_the_first_torn_file(model, tmp_path):
    with LLM(model) as llm:
        computed, _ = generate(llm)
    script = f"import cleave; cleave.LLM({str(model)!r}, kv_disk_dir={str(tmp_path)!r}).generate([{PROMPT}])"
    subprocess.run([sys.executable, "-c", script], check=True)  # it never calls close()
    with LLM(model, kv_disk_dir=tmp_path) as llm:
        assert generate(llm) == (computed, ALL_BUT_THE_LAST_BLOCK)
    os.truncate(sorted(tmp_path.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)[100], 10)
    with LLM(model, kv_disk_dir=tmp_path) as llm:
        assert generate(llm) == (computed, 1600)
    with LLM(model, kv_disk_dir=tmp_path, quantization="wint8") as llm:
        assert generate(llm)[1] == 0


@pytest.mark.parametrize("closed", [True, False])
def test_an_llm_that_is_closed_or_dropped_leaves_no_thread(model, tmp_path, closed):
    llm = LLM(model, kv_disk_dir=tmp_path)
    generate(llm, PROMPT[:40])
    if closed:
        llm.close()
    else:
        del llm
    until(
        lambda: (closed or gc.collect() >= 0) and not any(t.name.startswith("kv ") for t in threading.enumerate()), 20
    )
