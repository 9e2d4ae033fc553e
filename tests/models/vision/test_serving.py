"""Images and video through a whole cluster and the OpenAI SDK, on a tiny ERNIE 4.5-VL."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest

from cleave import LLM, SamplingParams
from tests.cluster.launch import Cluster, until
from tests.drawings import data_url, pattern
from tests.models.vision.gate import HELD_AT
from tests.reasoning import apis
from tests.reasoning.cases import check_cases
from tests.reasoning.test_ernie import END, Pieces
from tests.vision_cases import chat, clip, expected, openai_messages
from tests.vision_checkpoints import tiny_vision_checkpoint

BLOCK = 16
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 2 * HELD_AT, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision_checkpoint("ernie-vl-paddle", tmp_path_factory.mktemp("ernie-vl"))


@pytest.fixture(scope="module")
def served(folder):
    flags = "--logits-processors", "tests.models.vision.gate:Gate", "--max-num-batched-tokens", 32
    with Cluster(*flags, model=folder, env={"PYTHONPATH": str(Path(__file__).parents[3])}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def offline(folder):
    with LLM(folder, enable_prefix_caching=False) as llm:
        yield llm


def ask(cluster, parts, *, stream=False, **fields):
    extra = SAMPLED | fields | {"return_token_ids": True}
    return cluster.client.chat.completions.create(
        model=cluster.model, messages=openai_messages(parts), stream=stream, extra_body=extra
    )


def tokens(reply):
    return [choice.message.completion_token_ids for choice in reply.choices]


def alone(llm, parts, **fields):
    """The tokens of one process that has no cache and is never interrupted."""
    (result,) = llm.chat(openai_messages(parts), SamplingParams(**SAMPLED | fields))
    return [output.token_ids for output in result.outputs]


@pytest.mark.parametrize("case", ["pictures", "videos"])
def test_reply_matches_transformers(served, case):
    want = expected()[f"ernie-vl-nested: {case}"]
    reply = ask(served, chat(case), temperature=0, max_tokens=6, logprobs=True)
    assert reply.usage.prompt_tokens == len(want["token_ids"])
    assert tokens(reply) == [[step["ids"][0] for step in want["steps"]]]
    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx([step["logprobs"][0] for step in want["steps"]], abs=0.05)


def test_only_the_same_image_shares_cached_blocks(served, offline):
    chats = [[pattern(168, 168, seed), "What is the weather?"] for seed in (10, 11, 10)]
    first, other, again = replies = [ask(served, parts) for parts in chats]
    assert first.choices[0].message.prompt_token_ids == other.choices[0].message.prompt_token_ids
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached == [0, 0, (again.usage.prompt_tokens - 1) // BLOCK * BLOCK]
    assert tokens(first) == tokens(again) == alone(offline, chats[0]) != tokens(other) == alone(offline, chats[1])


def test_cache_hit_that_ends_inside_an_image_or_before_another_changes_nothing(served, offline):
    for parts in ([pattern(112, 112, 12)], [pattern(112, 112, 12), "one", pattern(140, 140, 13)]) * 2:
        assert tokens(ask(served, parts)) == alone(offline, parts)


def test_choices_of_one_request_equal_the_offline_apis(served, offline):
    parts = [pattern(140, 84, 14), "Hello", clip(56, 56, 4, 2), pattern(140, 84, 14)]
    choices = tokens(ask(served, parts, n=3))
    assert choices == alone(offline, parts, n=3)
    assert len(set(map(tuple, choices))) == 3


def test_reasoning_budgets_hold_with_an_image(served, offline, folder):
    pieces = Pieces(folder)
    body = {
        "messages": openai_messages([pattern(84, 84, 15), "你好"]),
        # Random weights write markers and end tokens as readily as any other.
        "logit_bias": dict.fromkeys([END, *pieces.added.values()], -100),
    }
    first, *others = [check_cases(partial(door, served), pieces, body) for door in apis.ONLINE]
    assert [*others, check_cases(partial(apis.offline_whole, offline), pieces, body)] == [first] * 3


@pytest.mark.parametrize(
    ("url", "message"),
    [(data_url(b"not a picture"), "not a PNG, JPEG, WebP or GIF"), ("picture.png", "must begin with data:")],
)
def test_unusable_image_is_a_400(served, url, message):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]
    with pytest.raises(openai.BadRequestError, match=message):
        served.client.chat.completions.create(model=served.model, messages=[{"role": "user", "content": content}])


def test_placeholder_typed_by_a_user_is_text(served, folder):
    reply = ask(served, ["<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>", pattern(56, 56)], max_tokens=1)
    assert reply.choices[0].message.prompt_token_ids.count(Pieces(folder).added["<|IMAGE_START|>"]) == 1


def pid(cluster, role):
    (member,) = until(lambda: len(members := cluster.members(role)) == 1 and members)
    return member["pid"]


# With all three gone, no KV and no pixels are left anywhere: the gateway must have the request prepared again.
@pytest.mark.parametrize(
    "roles", [pytest.param(["decode"], marks=pytest.mark.chaos), ["preprocessor", "prefill", "decode"]], ids=" ".join
)
def test_reply_is_unchanged_when_processes_die_in_the_middle_of_it(served, offline, tmp_path, roles):
    parts, gate = [pattern(168, 112, 20 + len(roles)), "Hello", clip(56, 56, 4, 2)], tmp_path / "gate"
    gate.touch()
    received = []
    for chunk in ask(served, parts, stream=True, logits_processors_args={"gate": str(gate)}):
        received += getattr(chunk.choices[0].delta, "completion_token_ids", None) or []
        if len(received) >= HELD_AT // 2 and gate.exists():
            for victim in [pid(served, role) for role in roles]:
                os.kill(victim, signal.SIGKILL)
            gate.unlink()
    assert [received] == alone(offline, parts)
    served.wait_idle()


@pytest.mark.chaos
@pytest.mark.parametrize("roles", [["prefill"], ["preprocessor", "prefill"]], ids=" ".join)
def test_reply_is_unchanged_when_processes_die_before_its_image_is_encoded(served, offline, roles):
    parts = [pattern(168, 112, 30 + len(roles)), "Hello"]
    victims = [pid(served, role) for role in roles]
    os.kill(victims[-1], signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, served, parts)
        try:
            until(lambda: any(member["requests"] for member in served.members("gateway")))
        finally:
            for victim in victims:
                os.kill(victim, signal.SIGKILL)
        assert tokens(reply.result()) == alone(offline, parts)
    served.wait_idle()
