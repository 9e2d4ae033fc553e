"""Workers take KV from one another, by the index in a real Redis."""

import asyncio
import contextlib

import pytest

from cleave.kv import sender
from cleave.kv.hashes import block_hashes
from cleave.kv.sources import peer
from tests.cluster.launch import Redis
from tests.engine.jobs import make_job, make_start, tokens
from tests.workers import Hosted, eventually, link_to


@pytest.fixture(scope="module")
def redis():
    with Redis() as running:
        yield running


@pytest.fixture
async def host(model, redis):
    async def hosted(role, **flags):
        worker = await stack.enter_async_context(Hosted(role, model, redis_url=redis.url, **flags))
        if role == "decode":
            worker.link = await stack.enter_async_context(link_to(worker.member))
        return worker

    async with contextlib.AsyncExitStack() as stack:
        yield hosted


async def first_turn(decode, prefill=None, **fields):
    """The prompt and its reply: 6 full blocks, and 3 more tokens that have been run."""
    (result,) = await decode.link.generate(make_start(make_job(tokens(60), 40, **fields), prefill=prefill))
    await decode.idle()
    await decode.index.publish()
    return [*tokens(60), *result.token_ids]


@pytest.mark.parametrize("transport", ["auto", "frames"])
@pytest.mark.parametrize("decoder", ["the same", "another"])
async def test_prefill_takes_an_earlier_turn_with_its_reply_from_decode(host, undisturbed, decoder, transport):
    one, prefill = await host("decode"), await host("prefill", kv_transport=transport)
    history = await first_turn(one)
    one.allow(0)  # a holder gives its blocks whatever its engine does
    decode = await host("decode") if decoder == "another" else one
    decode.allow()
    start = make_start(make_job(history + tokens(50)), prefill=prefill.peer)
    (result,) = await decode.link.generate(start)
    assert [result] == undisturbed(start) and result.cached_tokens == 96
    assert prefill.load.hit_tokens["peer"] == 96 and prefill.load.computed_tokens["miss"] == 54
    assert prefill.load.fetched_bytes["peer"] == 6 * prefill.engine.memory.block_bytes


async def test_prefill_takes_a_prompt_from_another_prefill_worker(host, undisturbed):
    old, new = await host("prefill"), await host("prefill")
    await first_turn(await host("decode", enable_prefix_caching=False), old.peer)
    await old.idle()
    await old.index.publish()
    start = make_start(make_job(tokens(60) + tokens(30)), prefill=new.peer)
    (result,) = await (await host("decode")).link.generate(start)
    assert [result] == undisturbed(start) and result.cached_tokens == new.load.hit_tokens["peer"] == 48


async def test_two_pools_hold_more_prompts_than_either(host):
    small = {"max_model_len": 128, "kv_cache_memory_bytes": 40 * 8192, "local_prefill_tokens": 0}
    prefill, decode = await host("prefill", **small), await host("decode", **small)
    cached = 0
    for more in ([], tokens(18)):
        for seed in range(9):  # 45 blocks, and then 54
            start = make_start(make_job(tokens(80, seed) + more, 1), prefill=prefill.peer)
            cached += (await decode.link.generate(start))[0].cached_tokens
            await prefill.idle()
    assert cached > 40 * 16


async def test_a_prompt_and_its_reply_come_from_two_holders(host, undisturbed):
    prefill, decode, taker = await host("prefill"), await host("decode"), await host("decode")
    history = await first_turn(decode, prefill.peer)
    await prefill.index.publish()
    pool = decode.engine.kv._pool
    pool.give(pool.match(block_hashes(make_job(history), 16)[:3]))
    pool.allocate(pool.available - 3)  # all but the reply
    await decode.index.publish()
    start = make_start(make_job(history))
    (result,) = await taker.link.generate(start)
    assert [result] == undisturbed(start) and result.cached_tokens == 96
    assert prefill.load.blocks_sent == 4 + 3 and decode.load.blocks_sent == 3


@pytest.mark.parametrize(("flags", "fields"), [({}, {"cache_salt": "other"}), ({"quantization": "wint8"}, {})])
async def test_no_block_crosses_a_salt_or_a_fingerprint(host, flags, fields):
    holder, taker = await host("decode", **flags), await host("decode")
    history = await first_turn(holder, **fields)
    (result,) = await taker.link.generate(make_start(make_job(history)))
    assert result.cached_tokens == holder.load.blocks_sent == 0


async def test_a_drained_stream_moves_with_its_kv(host, undisturbed):
    old, new, prefill = await host("decode", speculative_tokens=0), await host("decode"), await host("prefill")
    start = make_start(make_job(tokens(60), 90))
    old.allow(45)
    await old.link.start(start)
    await old.link.read_until(lambda: len(old.link.results[0].token_ids) == 45)
    handing_over = asyncio.create_task(old.service.hand_over(old.index))
    await old.link.read_until(lambda: old.link.results[0].ended)
    begun = old.link.results[0]
    assert (begun.failure.kind, begun.failure.member) == ("peer_unavailable", old.peer.id)
    (rest,) = await new.link.generate(make_start(start.job, replay=begun.token_ids, prefill=prefill.peer))
    assert begun.scores + rest.scores == undisturbed(start)[0].scores
    assert new.load.hit_tokens["peer"] == 96 and not prefill.load.blocks_sent
    assert new.load.computed_tokens["short"] == 9
    await handing_over


@pytest.mark.parametrize("fault", ["gone", "silent", "stalled", "evicted"])
async def test_a_holder_that_fails_costs_only_the_blocks(host, undisturbed, monkeypatch, fault):
    holder = await host("decode", max_model_len=128, kv_cache_memory_bytes=9 * 8192)
    taker, history = await host("decode"), await first_turn(holder)
    reached, going_on, send = asyncio.Event(), asyncio.Event(), sender.Transfer.send

    async def held_up(transfer, blocks):
        reached.set()
        await going_on.wait()
        await send(transfer, blocks)

    monkeypatch.setattr(sender.Transfer, "send", held_up)
    if fault == "gone":
        holder.peer.address = f"127.0.0.1:{holder.exchange.sender._port}"  # which speaks no gRPC
        await holder.index.publish()
    elif fault == "silent":
        monkeypatch.setattr(taker.channels, "connected", lambda _: going_on.wait())
    elif fault == "stalled":
        monkeypatch.setattr(taker.exchange.sources[-2].rate, "seconds", lambda tokens: 0.001)
    if fault != "evicted":
        monkeypatch.setattr(peer, "_ANSWER_SECONDS", 0.2)
    start = make_start(make_job(history))
    fetching = asyncio.create_task(taker.link.generate(start))
    if fault == "evicted":  # three blocks are free, and two more are written over in mid-transfer
        await reached.wait()
        await holder.link.generate(make_start(make_job(tokens(75, 1), 1)))
        going_on.set()
    (result,) = await fetching
    assert [result] == undisturbed(start) and result.cached_tokens == (64 if fault == "evicted" else 0)
    assert taker.load.computed_tokens["failed"] == (0 if fault == "evicted" else 100)
    await taker.idle()
    await eventually(lambda: not holder.exchange.sender._transfers)
