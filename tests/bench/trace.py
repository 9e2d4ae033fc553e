"""Replays an hour of chat traffic through a simulated cluster, split by role and colocated.

The trace is Mooncake's `conversation_trace.jsonl` (FAST '25, Apache-2.0), as `traces/conversation.jsonl` in the folder
that CLEAVE_PUBLISHED names. It has each request's arrival, lengths, and an id for each 512 tokens of its prompt.
"""

import argparse
import asyncio
import gc
import json
import os
import statistics
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

from tests.bench.measure import table
from tests.bench.simulated import Cluster, Speeds, VirtualTime
from tests.cluster.launch import Redis

PIECE = 512
NATIVE_WORKERS = 8  # that get the trace at its own pace
TTFT, GAP = 10.0, 0.05  # seconds. A good request has its first token by then, and nine gaps in ten no longer.


class Turn(NamedTuple):
    arrival: float
    pieces: list[int]
    length: int
    new_tokens: int

    def token_ids(self):
        return [token for piece in self.pieces for token in [piece] * PIECE][: self.length]


def read(path, pace):
    """Chats begin `pace` times sooner, and each keeps the pauses between its turns."""
    began, turns = {}, []
    for line in map(json.loads, path.read_text().splitlines()):
        seconds, chat = line["timestamp"] / 1000, tuple(line["hash_ids"][:2])  # all begin with one system prompt
        arrival = seconds - began.setdefault(chat, seconds) * (1 - 1 / pace)
        turns.append(Turn(arrival, line["hash_ids"], line["input_length"], line["output_length"]))
    return sorted(turns)


def joint_hits(turns, tokens, block_size):
    """Of one least-recently-used cache of so many tokens, which holds a prompt from the moment it arrives."""
    cache, held, hits = OrderedDict(), 0, 0
    for turn in turns:
        sizes = [min(PIECE, turn.length - PIECE * place) for place in range(len(turn.pieces))]
        found = 0
        for piece, size in zip(turn.pieces, sizes, strict=True):
            if piece not in cache:
                break
            found += min(size, cache[piece])
        hits += min(found, turn.length - 1) // block_size * block_size
        for piece, size in reversed([*zip(turn.pieces, sizes, strict=True)]):
            held += size - cache.pop(piece, 0)
            cache[piece] = size
        while held > tokens:
            held -= cache.popitem(last=False)[1]
    return hits


async def replay(redis, speeds, turns, prefills, decodes):
    async def play(turn):
        await asyncio.sleep(turn.arrival)
        return await cluster.request(turn.token_ids(), turn.new_tokens)

    async with Cluster(redis, speeds, prefills, decodes) as cluster:
        return await asyncio.gather(*map(play, turns)), list(cluster.workers.values())


def good(outcome):
    slow = sum(count for seconds, count in outcome.gaps.items() if seconds > GAP)
    return outcome.ttft <= TTFT and slow <= outcome.gaps.total() / 10


def hot_spot(workers):
    """The most tokens that one worker ran, over the mean of its role."""
    by_role = [[each.tokens for each in workers if each.member.role == role] for role in ("prefill", "decode")]
    return max(max(tokens) / statistics.mean(tokens) for tokens in by_role if tokens)


def measure(turns, speeds, prefills, decodes):
    gc.collect()
    gc.disable()  # it would walk millions of blocks, again and again
    with Redis() as redis, asyncio.Runner(loop_factory=VirtualTime) as runner:
        outcomes, workers = runner.run(replay(redis.client, speeds, turns, prefills, decodes))
    asked = sum(turn.length for turn in turns)
    hits = asked - sum(outcome.computed for outcome in outcomes)
    return (
        f"{prefills} + {decodes}",
        hits / asked,
        hits / joint_hits(turns, len(workers) * speeds.pool_tokens, speeds.block_size),
        hot_spot(workers),
        sum(worker.copied for worker in workers) / asked,
        statistics.median(outcome.ttft for outcome in outcomes),
        statistics.mean(map(good, outcomes)),
    )


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--prefill-shares", type=float, nargs="+", default=[0.5, 0])
    parser.add_argument("--block-size", type=int, default=16, help="128 is several times as quick")
    arguments = parser.parse_args()
    heads = "prefill + decode", "hits", "of one cache's", "busiest over mean", "copied", "median TTFT, s", "goodput"
    for count in arguments.workers:
        turns = read(Path(folder, "traces/conversation.jsonl"), count / NATIVE_WORKERS)
        splits = [round(count * share) for share in arguments.prefill_shares]
        table(heads, *(measure(turns, Speeds(block_size=arguments.block_size), n, count - n) for n in splits))


if __name__ == "__main__":
    if published := os.environ.get("CLEAVE_PUBLISHED"):
        main(published)
    else:
        print("Left out: CLEAVE_PUBLISHED names no folder with traces/conversation.jsonl.")
