"""Whatever dies, the client gets the tokens that it would have had."""

import asyncio
import os
import signal
from pathlib import Path

import openai
import pytest

from tests.chaos import traffic
from tests.chaos.site import Site
from tests.chaos.storm import Storm
from tests.cluster.launch import until

CALLS = list(traffic.calls(seed=1).values())


@pytest.fixture(scope="module")
def running():
    flags = ("--logits-processors", "tests.chaos.poison:Poison", "--max-attempts", 4, "--grace-period", 0.2)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    with Site(*flags, env={"PYTHONPATH": path}) as site:
        yield site


@pytest.fixture
def site(running):
    running.wait_whole()
    yield running
    running.assert_nothing_held()


@pytest.fixture(scope="module")
def expected(running):
    return asyncio.run(running.replies(CALLS))


def at_chunks(*moments):
    """Does each thing when that many chunks have come."""
    actions, seen = dict(moments), 0

    def on_chunk():
        nonlocal seen
        seen += 1
        actions.pop(seen, lambda: None)()

    on_chunk.pending = actions
    return on_chunk


def resumes(site):
    return site.cluster.log.count("Placing ")


@pytest.mark.parametrize(
    ("role", "number"),
    [
        ("decode", signal.SIGKILL),
        ("decode", signal.SIGTERM),
        ("postprocessor", signal.SIGSTOP),
        pytest.param("postprocessor", signal.SIGKILL, marks=pytest.mark.chaos),
        pytest.param("decode", signal.SIGSTOP, marks=pytest.mark.chaos),
    ],
)
async def test_streams_carry_on_when_the_only_member_of_a_role_is_lost(site, expected, role, number):
    before = resumes(site)
    assert await site.replies(CALLS, at_chunks((100, lambda: site.signal(role, number)))) == expected
    assert resumes(site) > before


@pytest.mark.parametrize("kind", ["budget", "tool", "held", "grammar"])
async def test_a_reply_carries_on_from_the_middle_of_its_forced_sentence_call_or_stop(site, kind):
    call = traffic.calls(seed=2, tokens=30)[kind]
    undisturbed, before = await site.replies([call]), resumes(site)
    assert await site.replies([call], at_chunks((12, lambda: site.signal("postprocessor")))) == undisturbed
    assert resumes(site) > before


async def test_decode_computes_the_prompt_when_prefill_dies_in_the_middle_of_it(site):
    call = traffic.calls(seed=3)["long"]
    call.arguments["prompt"] *= 4
    call.extra["cache_salt"] = "one"
    undisturbed, before = await site.replies([call]), resumes(site)
    site.cluster.wait_idle()
    call.extra["cache_salt"] = "two"
    reply = asyncio.create_task(site.replies([call]))
    await asyncio.to_thread(until, lambda: site.cluster.members("prefill")[0]["blocks_held"])
    site.signal("prefill")
    assert await reply == undisturbed
    assert resumes(site) > before


async def test_requests_wait_for_the_only_preprocessor(site, expected):
    site.signal("preprocessor")
    assert await site.replies(CALLS) == expected


async def test_streams_and_new_requests_go_on_without_redis(site, expected):
    assert await site.replies(CALLS, at_chunks((50, site.redis.process.kill))) == expected
    assert await site.replies(CALLS[:2]) == expected[:2]
    assert site.cluster.healthy()
    site.restart_redis()


async def test_a_dead_gateways_work_and_slots_are_freed(site):
    call = traffic.calls(seed=4, tokens=5000)["choices"]
    with pytest.raises(Exception, match=r"(?i)connection|closed|read"):
        await site.replies([call], at_chunks((5, lambda: site.signal("gateway"))))
    site.assert_nothing_held()


@pytest.mark.chaos
async def test_a_request_that_kills_workers_fails_alone(site, expected):
    poisoned = traffic.Call(
        "completions", CALLS[0].arguments | {"prompt": "Hi"}, {"logits_processors_args": {"poison": 1}}
    )
    del poisoned.arguments["messages"], poisoned.arguments["logprobs"]
    before = site.cluster.log.count("exited with status 70")
    failed, innocent = await asyncio.gather(site.replies([poisoned]), site.replies(CALLS), return_exceptions=True)
    assert isinstance(failed, openai.InternalServerError)
    assert "not tried again" in failed.message
    assert innocent == expected
    until(lambda: site.cluster.log.count("exited with status 70") - before == 4)


async def test_a_short_storm(site):
    await Storm(site, seed=7, variants=1).run(faults=4, requests=20, clients=6)
