"""Several models behind one gateway."""

import contextlib
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Cluster, Process, Redis, until
from tests.telemetry.rig import Scrape


def complete(cluster, model, **fields):
    body = {"model": model, "prompt": "Once upon a time " * 8, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return cluster.http.post("/v1/completions", json=body | fields)


def health(cluster, model):
    return cluster.http.get("/health", params={"model": model}).status_code


def names(cluster):
    return [model.id for model in cluster.client.models.list()]


def test_a_model_with_the_same_weights_joins_stays_apart_and_leaves(tmp_path):
    folder = tiny_checkpoint("llama", tmp_path, max_position_embeddings=8192)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis())
        narrow = ("--prefill", 0, "--max-num-seqs", 1, "--max-queued-requests", 1)
        cluster = stack.enter_context(
            Cluster("--redis-url", redis.url, "--served-model-name", "a", *narrow, model=folder)
        )
        assert (health(cluster, "b"), complete(cluster, "b").status_code) == (503, 404)
        own = ("--redis-url", redis.url, "--model", folder, "--served-model-name", "b", "--deployment", "b")
        roles = {"preprocessor": (), "postprocessor": (), "decode": ("--quantization", "wint8")}
        services = [stack.enter_context(Process([*CLEAVE, role, *own, *more])) for role, more in roles.items()]
        until(lambda: health(cluster, "b") == 200)
        assert names(cluster) == ["a", "b"]
        assert Counter(member.get("model") for member in cluster.members()) == {None: 1, "a": 3, "b": 3}
        replies = [complete(cluster, name).json() for name in ["a", "b", None, "null", "default"] * 3]
        assert [reply["model"] for reply in replies] == ["a", "b", "a", "a", "a"] * 3
        assert len({(reply["model"], reply["system_fingerprint"]) for reply in replies}) == 2
        assert len({reply["system_fingerprint"] for reply in replies}) == 2

        with ThreadPoolExecutor() as pool:
            stop = threading.Event()
            body = {"model": "a", "prompt": "Hi", "n": 128, "max_tokens": 8000, "ignore_eos": True, "stream": True}
            with cluster.http.stream("POST", "/v1/completions", json=body) as running:
                reading = pool.submit(lambda: any(stop.is_set() for _ in running.iter_raw()))
                waiting = pool.submit(complete, cluster, "a", priority=1)
                until(lambda: redis.queued() == 1)
                assert complete(cluster, "a", priority=1).status_code == 429
                assert complete(cluster, "b").status_code == 200
                stop.set()
                assert reading.result()
            assert waiting.result().status_code == 200

        scrape = Scrape(cluster.http.get("/metrics").text)
        assert scrape("cleave_generated_tokens_total", model="b") == 4 * 8
        assert [scrape("cleave_requests_total", model=name, outcome="overloaded") for name in "ab"] == [1, 0]
        assert scrape("cleave_member_slots", model="a") == 1

        services[-1].process.kill()
        until(lambda: health(cluster, "b") == 503)
        assert cluster.healthy() and complete(cluster, "a").status_code == 200
        for service in services:
            service.stop()
        until(lambda: names(cluster) == ["a"], timeout=30)
        assert complete(cluster, "b").status_code == 404


@pytest.mark.chaos
def test_no_reply_comes_from_the_wrong_model_under_load_and_kills(tmp_path):
    first, second = (str(tiny_checkpoint(family, tmp_path / family)) for family in ("llama", "qwen2"))
    flags = ("--model", second, "--decode", 2, "--max-num-seqs", 4)
    with Cluster(*flags, model=first) as cluster, ThreadPoolExecutor(12) as pool:

        def ask(model):
            reply = complete(cluster, model, max_tokens=60, return_token_ids=True).raise_for_status().json()
            return reply["model"], reply["choices"][0]["completion_token_ids"]

        def keep_asking(model):
            while not stop.is_set():
                assert ask(model) == calm[model or first]
                answered[model] += 1

        calm, stop, answered = {model: ask(model) for model in (first, second)}, threading.Event(), Counter()
        assert calm[first][1] != calm[second][1]
        whole, draw = len(cluster.members()), random.Random(0)
        callers = [pool.submit(keep_asking, model) for model in (first, second, None) * 4]
        try:
            for turn in range(12):
                own = [
                    member["pid"] for member in cluster.members() if member.get("model") == [first, second][turn % 2]
                ]
                killed = own if turn < 2 else draw.sample(own, 2)
                for pid in killed:
                    os.kill(pid, signal.SIGKILL)
                until(lambda killed=killed: sum(member["pid"] not in killed for member in cluster.members()) == whole)
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert min(answered[model] for model in (first, second, None)) > 12
        cluster.wait_idle()
