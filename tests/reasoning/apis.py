"""Every way of asking for a chat reply. Each takes HTTP bodies, runs them at once, and gives a Reply for each."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import grpc

from cleave import SamplingParams
from cleave.protocol.chat.body import ChatBody
from cleave.v1.inference_pb2 import FinishReason
from cleave.v1.inference_pb2_grpc import InferenceStub


@dataclass
class Reply:
    ids: list[int]
    reasoning: str
    content: str
    reasoning_tokens: int
    finish_reason: str


def at_once(ask):
    def api(cluster, bodies):
        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(threads.map(lambda body: ask(cluster, body), bodies))

    return api


def _create(cluster, body, **options):
    extra = body | {"return_token_ids": True}
    return cluster.client.chat.completions.create(model=cluster.model, messages=[], extra_body=extra, **options)


def _added_up(messages, usage, finish_reason):
    messages = [message.model_dump() for message in messages]
    return Reply(
        [token for message in messages for token in message.get("completion_token_ids") or ()],
        "".join(message.get("reasoning_content") or "" for message in messages),
        "".join(message["content"] or "" for message in messages),
        usage.completion_tokens_details.reasoning_tokens,
        finish_reason,
    )


@at_once
def http_whole(cluster, body):
    reply = _create(cluster, body)
    return _added_up([reply.choices[0].message], reply.usage, reply.choices[0].finish_reason)


@at_once
def http_streamed(cluster, body):
    *chunks, last = _create(cluster, body, stream=True, stream_options={"include_usage": True})
    return _added_up([chunk.choices[0].delta for chunk in chunks], last.usage, chunks[-1].choices[0].finish_reason)


@at_once
def grpc_streamed(cluster, body):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        responses = list(InferenceStub(channel).Generate(ChatBody.parse(body).to_request()))
    deltas = [delta for response in responses for delta in response.deltas]
    return Reply(
        [token for delta in deltas for token in delta.token_ids],
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        responses[-1].usage.reasoning_tokens,
        FinishReason.Name(deltas[-1].finish_reason).lower(),
    )


def _arguments(body):
    names = {field.name for field in fields(SamplingParams)}
    params = SamplingParams(**{name: value for name, value in body.items() if name in names})
    return {"sampling_params": params} | {name: value for name, value in body.items() if name not in names}


def _from_outputs(outputs):
    return Reply(
        [token for output in outputs for token in output.token_ids],
        "".join(output.reasoning_content for output in outputs),
        "".join(output.text for output in outputs),
        outputs[-1].reasoning_tokens,
        outputs[-1].finish_reason,
    )


@at_once
def offline_whole(llm, body):
    (result,) = llm.chat(**_arguments(body), progress=False)
    return _from_outputs(result.outputs)


def offline_streamed(async_llm, bodies):
    async def ask(body):
        return _from_outputs([result.outputs[0] async for result in async_llm.chat(**_arguments(body))])

    async def ask_all():
        return await asyncio.gather(*map(ask, bodies))

    return asyncio.run(ask_all())


ONLINE = (http_whole, http_streamed, grpc_streamed)
