"""CPU per token of the gateway and postprocessor, over that of a bare FastAPI endpoint that streams the same events.

A recorded token stream stands in for the model, one token for every stream at each tick.
"""

import asyncio
import contextlib
import json
import resource
import sys
import time

import psutil
import uvicorn
import uvloop
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.service import new_member, run_service
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.cluster_pb2 import Load
from cleave.v1.decode_pb2 import Step
from cleave.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from cleave.v1.inference_pb2 import LENGTH
from tests.bench.measure import table
from tests.cluster.launch import CLEAVE, SMOL, ClusterApi, Process, Redis, free_port, until

TEXT = "The tide went out at dawn, and the boats lay on their sides in the mud, waiting for it to return. "
TOKENS_PER_SECOND = 4000  # over all streams; slow enough that no event is merged with the next
SECONDS = 8  # measured, once all streams are open
THIS = [sys.executable, "-m", "tests.bench.frontend"]


def recording():
    checkpoint = open_checkpoint(Settings(model=SMOL), weights=False)
    tokenizer = load_tokenizer(checkpoint)
    return checkpoint.key, [(token, tokenizer.decode([token])) for token in tokenizer.encode(TEXT)]


class Playback(DecodeServicer):
    def __init__(self, tokens, tick):
        self._tokens, self._tick = tokens, tick

    async def Link(self, orders, context):
        async def follow():
            async for order in orders:
                for start in order.starts:
                    left.update({choice.stream: start.job.sampling.max_tokens for choice in start.choices})
                for stream in order.cancels:
                    left.pop(stream, None)

        left = {}
        following = asyncio.create_task(follow())
        while not following.done():
            await asyncio.sleep(self._tick)
            step = Step()
            for stream, count in list(left.items()):
                token, _ = self._tokens[-count % len(self._tokens)]
                step.outputs.add(stream=stream, token_ids=[token], finish_reason=LENGTH if count == 1 else None)
                left[stream] -= 1
            await context.write(step)


def run_playback(redis_url, tick):
    member = new_member("decode")
    (member.model_key, tokens), member.fingerprint, member.slots = recording(), "recorded", 10_000
    playback, settings = Playback(tokens, tick), Settings(redis_url=redis_url, grace_period=0)
    member.max_model_len = 1 << 20
    uvloop.run(run_service(settings, member, lambda server: add_DecodeServicer_to_server(playback, server), Load))


def run_bare(port, tick):
    (_, tokens), ticked = recording(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def ticking(_):
        async def tick_on():
            while True:
                await asyncio.sleep(tick)
                ticked.set()
                ticked.clear()

        task = asyncio.create_task(tick_on())
        yield
        task.cancel()

    app = FastAPI(lifespan=ticking)

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        head = {
            "id": f"chatcmpl-{0:032}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": SMOL,
        }

        async def events(count):
            for position in range(count):
                await ticked.wait()
                delta = {"content": tokens[position % len(tokens)][1]}
                choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
                yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"

        return StreamingResponse(events((await request.json())["max_tokens"]), media_type="text/event-stream")

    uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False, timeout_graceful_shutdown=1)


class Reader(asyncio.Protocol):
    events = 0

    def data_received(self, data):
        self.events += data.count(b"data: {")


async def cost(port, streams, processes):
    """Microseconds of CPU per event."""
    body = json.dumps({"messages": [{"role": "user", "content": "Go on."}], "stream": True, "max_tokens": 4000})
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    opened = []
    for _ in range(streams):
        opened.append(await asyncio.get_running_loop().create_connection(Reader, "127.0.0.1", port))
        opened[-1][0].write(request)
    async with asyncio.timeout(120):
        while not all(reader.events for _, reader in opened):
            await asyncio.sleep(0.1)

    def reading():
        seconds = sum(sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in processes)
        return seconds, sum(reader.events for _, reader in opened)

    before = reading()
    await asyncio.sleep(SECONDS)
    after = reading()
    for transport, _ in opened:
        transport.close()
    return 1e6 * (after[0] - before[0]) / (after[1] - before[1])


def compare(streams):
    tick, port, bare_port = streams / TOKENS_PER_SECOND, free_port(), free_port()
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis())
        env = {
            "CLEAVE_REDIS_URL": redis.url,
            "CLEAVE_MODEL": SMOL,
            "CLEAVE_PORT": str(port),
            "CLEAVE_GRACE_PERIOD": "0",
        }
        roles = ("gateway", "postprocessor", "preprocessor")
        *measured, _ = (stack.enter_context(Process([*CLEAVE, role], env)) for role in roles)
        stack.enter_context(Process([*THIS, "playback", redis.url, tick]))
        bare = stack.enter_context(Process([*THIS, "bare", bare_port, tick]))
        api = ClusterApi()
        api.connect(f"http://127.0.0.1:{port}")
        until(api.healthy)
        bare.wait_for("Uvicorn running")
        theirs, ours = uvloop.run(cost(bare_port, streams, [bare])), uvloop.run(cost(port, streams, measured))
    return streams, ours, theirs, ours / theirs


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    match sys.argv[1:]:
        case ["playback", url, tick]:
            run_playback(url, float(tick))
        case ["bare", port, tick]:
            run_bare(int(port), float(tick))
        case _:
            table(("streams", "Cleave (µs a token)", "bare FastAPI", "ratio"), compare(256), compare(2000))
