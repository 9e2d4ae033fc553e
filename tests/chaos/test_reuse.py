"""Three prefill and three decode workers with default flags are one KV cache."""

import asyncio
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.chaos import traffic
from tests.chaos.site import Site
from tests.cluster.launch import until

pytestmark = pytest.mark.chaos

TOPICS = ["rivers", "bread", "the moon", "chess", "bees", "trains"]
QUESTIONS = [
    "I am writing a short talk about {} for a class of twelve-year-olds who know nothing about it yet. They get bored "
    "quickly, they like surprising facts, and they ask hard questions. Please tell me how I should begin the talk.",
    "Thank you. Now give me one surprising fact about {} that they could check for themselves at home, and say why.",
    "Why?",
    "That is good. Which mistake do people most often make when they explain {} to children, and how do I avoid it?",
    "Finally, write the last two sentences of the talk about {}, so that the class wants to find out more afterwards.",
]


@pytest.fixture(scope="module")
def site():
    with Site("--prefill", 3, "--decode", 3) as running:
        yield running
        running.assert_nothing_held()


def total(site, name, **labels):
    families = text_string_to_metric_families(site.cluster.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"cleave_member_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def test_chats_reuse_their_history_and_cached_tokens_says_so(site):
    async def chat(client, topic):
        messages, usages = [], []
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question.format(topic)})
            reply = await client.chat.completions.create(
                model=site.cluster.model, messages=messages, temperature=0, max_tokens=48
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            usages.append(reply.usage)
        return usages

    async with site.client() as client:
        chats = await asyncio.gather(*(chat(client, topic) for topic in TOPICS))
    history = sum(usage.total_tokens for usages in chats for usage in usages[:-1])
    reused = sum(usage.prompt_tokens_details.cached_tokens for usages in chats for usage in usages[1:])
    print(f"{reused} of {history} tokens of history were reused: {reused / history:.1%}")
    assert reused > 0.9 * history

    site.cluster.wait_idle()
    uncached = sum(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens for some in chats for usage in some)
    assert total(site, "kv_computed_tokens_total") >= uncached - len(TOPICS) * len(QUESTIONS)
    assert total(site, "kv_hit_tokens_total", role="prefill", tier="peer") > 0
    assert total(site, "kv_fetched_bytes_total", role="decode", tier="prefill") > 0


async def test_after_a_kill_the_replay_takes_the_blocks_that_survive(site):
    call = traffic.calls(seed=5, tokens=100)["long"]
    (undisturbed,) = await site.replies([call])
    site.cluster.wait_idle()
    call.extra["cache_salt"] = "another"
    before, flowing = total(site, "kv_computed_tokens_total", role="prefill"), asyncio.Event()
    reply = asyncio.create_task(site.replies([call], flowing.set))
    await flowing.wait()
    (busy,) = until(lambda: [member for member in site.cluster.members("decode") if member["requests"]])
    os.kill(busy["pid"], signal.SIGKILL)
    assert await reply == [undisturbed]
    assert "Placing " in site.cluster.log
    site.cluster.wait_idle()
    prompt, generated, _ = undisturbed["usage"]
    assert prompt > 300 and total(site, "kv_computed_tokens_total", role="prefill") - before < prompt + 16 + generated
