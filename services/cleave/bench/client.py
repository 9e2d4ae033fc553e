"""Streams a workload from /v1/completions and notes when each token came."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError

from cleave.bench.workloads import Arrival

# Ordinary tokens in the vocabulary of any full-sized model.
_TOKEN_RANGE = (1000, 30000)


class EndpointError(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # None: the first that it lists
    api_key: str | None = None


@dataclass
class Trace:
    """Times are seconds from the workload's start."""

    arrival: Arrival
    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str = ""


async def play(endpoint: Endpoint, arrivals: Sequence[Arrival], chance: random.Random) -> list[Trace]:
    """Prompts are random token ids, so that no cache helps."""
    prompts = [[chance.randrange(*_TOKEN_RANGE) for _ in range(arrival.prompt_tokens)] for arrival in arrivals]
    url = endpoint.url.rstrip("/").removesuffix("/v1")
    # Not httpx, which takes several times the CPU for each event, often on the very cores that are being measured.
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=1800),
        connector=aiohttp.TCPConnector(limit=0),
        trust_env=True,
    ) as client:
        model = endpoint.model or await _first_model(client, url)
        start = time.perf_counter()
        return await asyncio.gather(
            *(_stream(client, url, model, *each, start) for each in zip(arrivals, prompts, strict=True))
        )


async def _first_model(client: aiohttp.ClientSession, url: str) -> str:
    try:
        async with client.get(f"{url}/v1/models", raise_for_status=True) as response:
            return str(orjson.loads(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, ValueError, LookupError) as error:
        raise EndpointError(f"Cannot list the models at {url}: {error}".splitlines()[0]) from error


async def _stream(
    client: aiohttp.ClientSession, url: str, model: str, arrival: Arrival, prompt: list[int], start: float
) -> Trace:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": arrival.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    await asyncio.sleep(start + arrival.at - time.perf_counter())
    trace = Trace(arrival, sent=time.perf_counter() - start)
    finished = False
    try:
        async with client.post(f"{url}/v1/completions", json=body) as response:
            if not response.ok:
                raise EndpointError(f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    finished |= _note(trace, data, time.perf_counter() - start)
        if not finished:
            raise EndpointError("the stream ended without a finish reason")
    except (aiohttp.ClientError, HttpProcessingError, EndpointError, ValueError) as error:
        trace.error = str(error) or type(error).__name__
    trace.tokens = trace.tokens or len(trace.chunks)  # a server that reports no usage
    return trace


def _note(trace: Trace, data: bytes, now: float) -> bool:
    """Whether the event finishes the reply."""
    event = orjson.loads(data)
    if "error" in event:
        raise EndpointError(str(event["error"])[:300])
    if usage := event.get("usage"):
        trace.tokens = usage["completion_tokens"]
    if not event.get("choices"):
        return False
    choice = event["choices"][0]
    finished = bool(choice.get("finish_reason"))
    # Some servers close with an event that holds no token.
    if choice.get("text") or not finished or not trace.chunks:
        trace.chunks.append(now)
    return finished
