"""Mixed requests, and everything about their replies that a failure must not change."""

import random
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field

FLAGS = ("--reasoning-parser", "think")
_TOPICS = ["rivers", "bread", "the moon", "chess", "bees", "trains", "glass", "东京"]
_WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 12, "maxLength": 24},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


@dataclass
class Call:
    route: str
    arguments: dict
    extra: dict = field(default_factory=dict)
    next_turn: list | None = None  # token ids


def _chat(text, *more):
    return [{"role": "user", "content": text}, *more]


def calls(seed, tokens=24):
    """One of each kind, by name."""
    topic = random.Random(seed).choice(_TOPICS)
    story = _chat(f"Write a long story about {topic}.")
    sampled = {"temperature": 0.9, "seed": seed, "max_tokens": tokens, "stream": True}
    endless = {"ignore_eos": True}
    return {
        "greedy": Call("chat", sampled | {"messages": story, "temperature": 0, "logprobs": True}, endless),
        "whole": Call("chat", sampled | {"messages": story, "stream": False}, endless),
        "penalties": Call(
            "chat",
            sampled | {"messages": story, "frequency_penalty": 0.7, "presence_penalty": 0.4, "top_p": 0.9},
            endless | {"repetition_penalty": 1.2, "top_k": 40},
        ),
        "choices": Call("chat", sampled | {"messages": story, "n": 3}, endless),
        "grammar": Call(
            "chat",
            sampled
            | {
                "messages": _chat(f"Invent a city famous for {topic}."),
                "response_format": {"type": "json_schema", "json_schema": {"name": "weather", "schema": _WEATHER}},
            },
        ),
        "tool": Call(
            "chat",
            sampled
            | {
                "messages": _chat("What is the weather in Rio de Janeiro?"),
                "tools": [{"type": "function", "function": {"name": "weather", "parameters": _WEATHER}}],
                "tool_choice": "required",
                "max_tokens": 2 * tokens,
            },
        ),
        # Every space begins a stop string, so some text is nearly always held back.
        "held": Call(
            "completions", sampled | {"prompt": f"All about {topic}:", "stop": [" the zebra", " qq"]}, endless
        ),
        "budget": Call(
            "chat",
            sampled | {"messages": [*story, {"role": "assistant", "content": "<think>Let me"}]},
            endless
            | {
                "continue_final_message": True,
                "logits_processors_args": {
                    "thinking_budget": tokens * 2 // 3,
                    "think_stop_sentence": "Time is up, so I will now give my answer.",
                },
            },
        ),
        "echo": Call(
            "completions", sampled | {"prompt": [f"On {topic}", "A list:"], "echo": True, "logprobs": 1}, endless
        ),
        "long": Call("completions", sampled | {"prompt": f"{seed} " + f"Some more on {topic}. " * 60}, endless),
        "embedding": Call("embeddings", {"input": [f"All about {topic}. " * 8]}),
    }


def two_turns(seed):
    """The second prompt is the first, its reply and more. Each run has a salt of its own, so it finds nothing older."""
    chance = random.Random(seed)
    first, more = ([chance.randrange(100, 20_000) for _ in range(count)] for count in (40, chance.choice([3, 30])))
    arguments = {"prompt": first, "temperature": 0.9, "seed": seed, "max_tokens": 26, "logprobs": 1, "stream": True}
    return Call("completions", arguments, {"ignore_eos": True}, more)


def heavy_calls():
    """Each wants more slots than a test's cluster has, so it is spread over the workers and preempted."""
    sampled = {"temperature": 0.9, "seed": 1, "max_tokens": 3, "stream": True}
    many, endless = [f"{number} is" for number in range(100)], {"ignore_eos": True}
    banned = {"bad_words": [f"word{number}" for number in range(4096)]}
    scored = {"prompt": "Some more on bees. " * 20, "n": 32, "echo": True, "logprobs": 20}
    return [
        Call("completions", sampled | {"prompt": "A word:", "n": 128}, endless | banned),
        Call("completions", sampled | {"prompt": many}, endless),
        Call("completions", sampled | scored, endless),
        Call("embeddings", {"input": many}),
    ]


async def send(client, model, call, on_chunk=lambda: None):
    """The reply in a form to compare, and the longest wait between two of its chunks."""
    if call.next_turn:
        turn = Call(call.route, call.arguments, call.extra | {"cache_salt": secrets.token_hex()})
        first, pause = await send(client, model, turn, on_chunk)
        prompt = call.arguments["prompt"] + first[0, "completion_token_ids"] + call.next_turn
        turn.arguments = call.arguments | {"prompt": prompt, "max_tokens": 4}
        second, later_pause = await send(client, model, turn, on_chunk)
        return [first, second], max(pause, later_pause)
    if call.route == "embeddings":
        reply = await client.embeddings.create(model=model, **call.arguments)
        return [item.embedding for item in reply.data], 0.0
    create = client.chat.completions.create if call.route == "chat" else client.completions.create
    options = {"stream_options": {"include_usage": True}} if call.arguments["stream"] else {}
    reply = await create(model=model, **call.arguments, **options, extra_body=call.extra | {"return_token_ids": True})
    result, pause, last = defaultdict(list), 0.0, None
    if not call.arguments["stream"]:
        _collect(result, reply.model_dump())
        return result, pause
    async for chunk in reply:
        pause, last = max(pause, time.monotonic() - (last or time.monotonic())), time.monotonic()
        _collect(result, chunk.model_dump())
        on_chunk()
    return result, pause


def _collect(result, chunk):
    if usage := chunk.get("usage"):
        result["usage"] = [usage["prompt_tokens"], usage["completion_tokens"], usage["completion_tokens_details"]]
    for choice in chunk["choices"]:
        index, part = choice["index"], choice.get("delta") or choice.get("message") or choice
        for name in ("role", "text", "content", "reasoning_content", "completion_token_ids"):
            result[index, name] += part.get(name) or []
        result[index, "finish"] += choice["finish_reason"] or ""
        logprobs = choice["logprobs"] or {}
        result[index, "logprobs"] += logprobs.get("token_logprobs") or logprobs.get("content") or []
        for tool in part.get("tool_calls") or []:
            result[index, "tool ids"] += [tool["index"]] if tool["id"] else []
            result[index, "tool", tool["index"]] += (tool["function"]["name"] or "") + (
                tool["function"]["arguments"] or ""
            )
