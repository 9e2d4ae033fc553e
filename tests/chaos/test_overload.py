"""More work than the cluster can take, clients that leave, and clients that do not read."""

import asyncio
import json
import random
import socket
import time
from collections import Counter
from http.client import HTTPResponse
from urllib.parse import urlsplit

import openai
import pytest

from tests.chaos import traffic
from tests.chaos.site import Site
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import until

SLOTS, QUEUE = 8, 8
SMALL = ("--max-num-seqs", SLOTS, "--max-queued-requests", QUEUE, "--max-model-len", 512)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """One slot, and a model so small that a stream outruns its reader at once."""
    model = tiny_checkpoint("llama", tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)
    with Site("--max-num-seqs", 1, "--max-queued-requests", 2, model=model) as site:
        yield site


async def open_stream(client, model, tokens, **extra):
    body = {"ignore_eos": True, "return_token_ids": True} | extra
    return await client.completions.create(model=model, prompt="Go", max_tokens=tokens, stream=True, extra_body=body)


async def test_the_queue_goes_by_priority_and_then_refuses_with_retry_after(narrow):
    def queued(count):
        return asyncio.to_thread(until, lambda: narrow.redis.queued() == count)

    async def finish(priority):
        async for _ in await open_stream(client, narrow.cluster.model, 20, priority=priority):
            pass
        order.append(priority)

    order = []
    async with narrow.client() as client:
        running = await open_stream(client, narrow.cluster.model, 16000, n=4, priority=-5)
        reading = asyncio.create_task(_read_all(running))
        late = asyncio.create_task(finish(5))
        await queued(1)
        urgent = asyncio.create_task(finish(-5))
        await queued(2)
        with pytest.raises(openai.RateLimitError) as refused:
            await finish(0)
        assert int(refused.value.response.headers["retry-after"]) >= 1
        reading.cancel()
        await running.close()
        await asyncio.gather(late, urgent)
    assert order == [-5, 5]
    narrow.assert_nothing_held()


async def _read_all(stream):
    async for _ in stream:
        pass


@pytest.mark.chaos
def test_a_reader_that_stalls_gives_up_its_slot_and_later_gets_every_token(narrow):
    body = {"prompt": "Go", "max_tokens": 12000, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    expected = narrow.cluster.http.post("/v1/completions", json=body).json()["choices"][0]["completion_token_ids"]
    payload = json.dumps(body | {"stream": True, "logprobs": 20}).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        stalled.connect(("127.0.0.1", urlsplit(narrow.cluster.url).port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        head += f"Content-Length: {len(payload)}\r\n\r\n"
        stalled.sendall(head.encode() + payload)
        stalled.recv(1, socket.MSG_PEEK)

        other = narrow.cluster.http.post("/v1/completions", json=body | {"max_tokens": 5})
        assert other.json()["choices"][0]["completion_token_ids"] == expected[:5]
        until(lambda: narrow.cluster.members("decode")[0]["blocks_held"] == 0)

        reply = HTTPResponse(stalled)
        reply.begin()
        events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
    assert [token for event in events for token in event["choices"][0]["completion_token_ids"]] == expected
    narrow.assert_nothing_held()


def resident(site):
    return sum(process.memory_info().rss for process in site.processes())


@pytest.mark.chaos
async def test_ten_times_capacity_for_five_minutes_gives_only_200_and_429_in_flat_memory():
    statuses, memory = Counter(), []
    calls = [call for seed in range(20) for name, call in traffic.calls(seed).items() if name != "long"]

    async def press(client, chance, end):
        while time.monotonic() < end:
            try:
                await traffic.send(client, site.cluster.model, chance.choice(calls))
                statuses[200] += 1
            except openai.APIStatusError as error:
                statuses[error.status_code] += 1
                await asyncio.sleep(chance.uniform(1, 3))

    with Site(*SMALL, "--kv-cache-memory-bytes", "24MiB") as site:
        end = time.monotonic() + 300
        async with site.client() as client, asyncio.TaskGroup() as tasks:
            for number in range(10 * (SLOTS + QUEUE)):
                tasks.create_task(press(client, random.Random(number), end))
            while time.monotonic() < end:
                await asyncio.sleep(30)
                memory.append(resident(site))
        print(f"{dict(statuses)}; resident MiB every 30 s: {[size >> 20 for size in memory]}")
        print("preemptions:", site.cluster.members("decode")[0]["preemptions"])
        site.assert_nothing_held()
    assert set(statuses) == {200, 429}
    assert max(memory[2:]) < 1.03 * memory[2]


@pytest.mark.chaos
async def test_a_thousand_abandoned_streams_leave_nothing_held():
    async def abandon(client, chance):
        for _ in range(50):
            call = chance.choice([call for call in traffic.calls(chance.randrange(99), 2000).values() if call.extra])
            request = asyncio.create_task(traffic.send(client, site.cluster.model, call))
            await asyncio.sleep(chance.choice([0.01, 0.1, 1.0, 3.0]) * chance.random())  # in any phase
            assert request.cancel()

    with Site("--max-num-seqs", SLOTS) as site:
        async with site.client() as client:
            await asyncio.gather(*(abandon(client, random.Random(number)) for number in range(20)))
            site.assert_nothing_held()
        assert site.cluster.members("decode")[0]["blocks_received"] > 0
        assert "Traceback" not in site.cluster.log
