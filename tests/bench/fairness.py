"""What one heavy request costs others: a short request's TTFT beside it, memory, and the shares of two floods."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import aiohttp
import uvloop

from tests.bench.measure import table
from tests.cluster.launch import Cluster

KEYS = ("first", "second")
SECONDS = 12
ENDLESS = {"ignore_eos": True, "stream": True}
chance = random.Random(1)


def ids(count):
    return [chance.randrange(1000, 40000) for _ in range(count)]


def words(count):
    return ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=250)) for _ in range(count)]


# Each gives a route, a body, and how many are sent at once.
HEAVY = {
    "`n` 128": lambda: ("/v1/completions", ENDLESS | {"prompt": ids(30), "n": 128, "max_tokens": 1000}, 1),
    "1,500 prompts": lambda: ("/v1/completions", ENDLESS | {"prompt": [ids(40) for _ in range(1500)]}, 1),
    "1,500 embedding inputs": lambda: ("/v1/embeddings", {"input": [w[:100] for w in words(1500)]}, 1),
    "12 prompts of 4,000 tokens": lambda: ("/v1/completions", ENDLESS | {"prompt": [ids(4000) for _ in range(12)]}, 1),
    "`prompt_logprobs` 20, `n` 128, 3,000 tokens": lambda: (
        "/v1/completions",
        {"prompt": ids(3000), "n": 128, "prompt_logprobs": 20, "max_tokens": 2},
        1,
    ),
    "4,096 `bad_words`, `n` 128": lambda: (
        "/v1/completions",
        ENDLESS | {"prompt": ids(30), "n": 128, "max_tokens": 1000, "bad_words": words(4096)},
        1,
    ),
    "`/pooling` of `all`, 8 inputs": lambda: (
        "/pooling",
        {"input": [" ".join(words(6))] * 8, "pooling_type": "all"},
        1,
    ),
    "24 bodies of 30 MB": lambda: ("/v1/completions", {"prompt": "word " * 6_000_000}, 24),
}


def post(session, path, body, key):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return session.post(path, data=data, headers={"Authorization": f"Bearer {key}"})


async def drain(session, path, body, key):
    async with post(session, path, body, key) as response:
        async for _ in response.content.iter_any():
            pass
    return response.status


async def ttft(session, key, tokens=40):
    began = time.perf_counter()
    async with post(session, "/v1/completions", {"prompt": ids(tokens), "max_tokens": 1, "stream": True}, key) as reply:
        assert reply.status == 200, await reply.text()
        await reply.content.readany()
        return time.perf_counter() - began


async def full_step(session):
    """The longer of a step of 256 prompt tokens, over a prompt of 4,096, and one of 64 streams."""
    prefill = await ttft(session, KEYS[0], 4096) / 16
    began = time.perf_counter()
    await drain(session, "/v1/completions", ENDLESS | {"prompt": ids(8), "n": 64, "max_tokens": 32}, KEYS[0])
    return prefill, (time.perf_counter() - began) / 32


def memory(pid):
    """What a process has of its own. The weights and prefill's KV pool are mapped files."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) >> 10


async def beside(cluster, session, name, key):
    path, body, copies = HEAVY[name]()
    roles = {member["pid"]: member["role"] for member in cluster.members()}
    before, growth, waits = {pid: memory(pid) for pid in roles}, Counter(), []

    async def watch():
        while True:
            for pid, role in roles.items():
                growth[role] = max(growth[role], memory(pid) - before[pid])
            await asyncio.sleep(0.05)

    data, watching = json.dumps(body).encode(), asyncio.create_task(watch())
    heavy = asyncio.gather(*(drain(session, path, data, KEYS[0]) for _ in range(copies)))
    end = time.monotonic() + (SECONDS if body.get("stream") or path == "/v1/embeddings" else 120)
    while not heavy.done() and time.monotonic() < end:
        await asyncio.sleep(chance.uniform(0.1, 0.4))
        waits.append(await ttft(session, key))
    status = ", ".join(map(str, set(heavy.result()))) if heavy.done() else "running"
    for task in (heavy, watching):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    await asyncio.to_thread(cluster.wait_idle)
    assert {member["pid"] for member in cluster.members()} == set(roles), "a process was restarted"
    role, grown = growth.most_common(1)[0]
    return name, status, round(1000 * statistics.median(waits)), round(1000 * max(waits)), f"{grown} ({role})"


async def floods(session, shapes, seconds):
    """Each key's generated tokens. A shape is a number of clients and what each asks for, again and again."""
    served = Counter()

    async def client(key, body):
        while True:
            async with post(session, "/v1/completions", ENDLESS | body() | {"return_token_ids": True}, key) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        served[key] += len(json.loads(line[6:])["choices"][0].get("completion_token_ids", ()))

    clients = []
    for key, (count, body) in zip(KEYS, shapes, strict=True):
        clients += [asyncio.create_task(client(key, body)) for _ in range(count)]
        await asyncio.sleep(2)
    served.clear()
    await asyncio.sleep(seconds)
    for task in clients:
        task.cancel()
    await asyncio.gather(*clients, return_exceptions=True)
    return [served[key] for key in KEYS]


FLOODS = {
    "200 clients against 50": [(count, lambda: {"prompt": ids(8), "max_tokens": 64}) for count in (200, 50)],
    "`n` 128 at priority -9 against 50 clients": [
        (1, lambda: {"prompt": ids(8), "n": 128, "max_tokens": 2000, "priority": -9}),
        (50, lambda: {"prompt": ids(8), "max_tokens": 64}),
    ],
    "1,500 prompts against `n` 128": [
        (1, lambda: {"prompt": [ids(8) for _ in range(1500)], "max_tokens": 64}),
        (1, lambda: {"prompt": ids(8), "n": 128, "max_tokens": 2000}),
    ],
}


async def main(only):
    with Cluster("--api-key", KEYS[0], "--api-key", KEYS[1]) as cluster:
        options = {
            "connector": aiohttp.TCPConnector(limit=0),
            "timeout": aiohttp.ClientTimeout(),
            "read_bufsize": 1 << 20,
        }
        async with aiohttp.ClientSession(cluster.url, **options) as session:
            calm = statistics.median([await ttft(session, KEYS[1]) for _ in range(20)])
            prefill, decode = await full_step(session)
            print(f"Calm TTFT: {1000 * calm:.0f} ms. A full step: {1000 * prefill:.0f} ms in prefill, ", end="")
            print(f"{1000 * decode:.0f} ms in decode.")
            for key, whose in zip(KEYS, ("the same key", "another key"), strict=True):
                rows = [await beside(cluster, session, name, key) for name in HEAVY if only in name]
                table((f"beside, from {whose}", "status", "median TTFT, ms", "longest", "most growth, MiB"), *rows)
            rows = []
            for name in filter(lambda name: only in f"floods: {name}", FLOODS):
                first, second = await floods(session, FLOODS[name], 30)
                rows.append((name, first, second, max(first, second) / min(first, second)))
                await asyncio.to_thread(cluster.wait_idle)
            table(("two keys flood for 30 s", "tokens", "tokens", "ratio"), *rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose names hold this.")
    uvloop.run(main(parser.parse_args().only))
