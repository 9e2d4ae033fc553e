"""Callers and models side by side on one real cluster, with several workers."""

import asyncio
import json
import subprocess
from collections import Counter

import pytest

from tests.chaos.site import SECRET, Site
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Process, until

SLOTS, CONTEXT = 4, 16384
TINY = ("--max-num-seqs", SLOTS, "--kv-cache-memory-bytes", "64MiB")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = tiny_checkpoint("llama", tmp_path_factory.mktemp("tiny"), max_position_embeddings=CONTEXT)
    with Site("--decode", 3, *TINY, model=model) as site:
        yield site


@pytest.fixture
def site(running):
    running.wait_whole()
    yield running
    running.assert_nothing_held()


def complete(site, **fields):
    body = {"prompt": "Go", "max_tokens": 8, "seed": 1, "ignore_eos": True, "return_token_ids": True} | fields
    response = site.cluster.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def tokens(reply):
    return [choice["completion_token_ids"] for choice in reply["choices"]]


def joining(site, role, *flags, model=None, env=SECRET):
    given = ("--model", model or site.cluster.model, "--redis-url", site.redis.url, "--grace-period", 0)
    return Process([*CLEAVE, role, *given, *(TINY if role == "decode" else ()), *flags], env)


def test_a_request_of_many_prompts_uses_every_worker_and_gives_each_prompt_its_own_tokens(site):
    prompts = [[5 + number] * 40 for number in range(90)]
    before = {member["id"]: member["blocks_received"] for member in site.cluster.members("decode")}
    together = tokens(complete(site, prompt=prompts))
    site.cluster.wait_idle()
    assert all(member["blocks_received"] > before[member["id"]] for member in site.cluster.members("decode"))
    assert together[::9] == [tokens(complete(site, prompt=prompt))[0] for prompt in prompts[::9]]


async def test_short_requests_pass_a_heavy_one_whose_tokens_stay_the_same(site):
    body = {"prompt": [7] * 50, "n": 4 * SLOTS, "max_tokens": 400}
    alone, short_alone = tokens(complete(site, **body)), tokens(complete(site))
    assert len(set(map(tuple, alone))) == len(alone)
    streamed, most, passed = [[] for _ in alone], 0, 0
    extra = {"ignore_eos": True, "return_token_ids": True}

    async def read(stream):
        async for chunk in stream:
            streamed[chunk.choices[0].index] += getattr(chunk.choices[0], "completion_token_ids", [])

    async with site.client() as client:
        stream = await client.completions.create(model="", seed=1, stream=True, extra_body=extra, **body)
        reading = asyncio.create_task(read(stream))
        while max(map(len, streamed)) < body["max_tokens"]:  # until then no slot has come free by itself
            assert tokens(await asyncio.to_thread(complete, site)) == short_alone
            passed += max(map(len, streamed)) < body["max_tokens"]
            loads = site.redis.client.hgetall(site.redis.key("load"))
            most = max([most, *(int(load) for member, load in loads.items() if member.startswith(b"decode"))])
        await reading
    assert streamed == alone
    assert passed and most == SLOTS


def test_many_embedding_inputs_keep_their_order_and_their_values(site):
    def embed(texts):
        return [
            item["embedding"] for item in site.cluster.http.post("/v1/embeddings", json={"input": texts}).json()["data"]
        ]

    texts = [f"Text number {number}" * (1 + number % 5) for number in range(60)]
    assert embed(texts)[::7] == [embed([text])[0] for text in texts[::7]]


def test_only_the_named_model_answers(site, tmp_path):
    other = tiny_checkpoint("qwen2", tmp_path)
    first = complete(site)
    with (
        joining(site, "preprocessor", "--served-model-name", "other", model=other),
        joining(site, "postprocessor", model=other),
        joining(site, "decode", model=other),
    ):
        until(
            lambda: Counter(member["state"] for member in site.cluster.members()) == {"ready": site.counts.total() + 3}
        )
        second = complete(site, model="other")
        assert tokens(second) != tokens(first) and second["system_fingerprint"] != first["system_fingerprint"]
        for _ in range(12):
            for name, expected in (("", first), (site.cluster.model, first), ("other", second)):
                reply = complete(site, model=name)
                assert [reply[field] for field in ("model", "system_fingerprint")] == [
                    expected[field] for field in ("model", "system_fingerprint")
                ]
                assert tokens(reply) == tokens(expected)


def test_members_that_do_not_fit_get_no_work_that_they_cannot_do_and_are_named(site):
    with (
        joining(site, "decode", "--max-model-len", 64),
        joining(site, "preprocessor", "--max-model-len", 64),
        joining(site, "postprocessor", env={"CLEAVE_CLUSTER_SECRET": "another secret altogether"}),
    ):
        odd = until(lambda: len(found := [m for m in site.cluster.members() if "problem" in m]) == 3 and found)
        assert {member["role"]: member["state"] for member in odd} == {
            "decode": "limited",
            "preprocessor": "unusable",
            "postprocessor": "unusable",
        }
        before = site.cluster.log.count("Placing ")
        for _ in range(8):
            assert len(tokens(complete(site, prompt=[[9] * 100] * 8))) == 8
        assert site.cluster.log.count("Placing ") == before
        status = subprocess.check_output([*CLEAVE, "status", "--url", site.cluster.url], text=True)
        overview = json.dumps(site.cluster.http.get("/internal/overview").json())
        for member in odd:
            said = f"{member['id']} is {member['state']}. {member['problem']}"
            assert said in status and said in site.cluster.log and member["problem"] in overview
