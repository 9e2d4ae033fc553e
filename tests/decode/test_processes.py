"""KV transfers between real worker processes, over mutual TLS and AES-GCM."""

import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cluster.launch import Redis
from tests.engine.jobs import make_job, make_start, tokens
from tests.workers import Hosted, Worker, eventually, link_to

SMALL_POOL = ("--max-model-len", 256, "--kv-cache-memory-bytes", 20 * 8192, "--local-prefill-tokens", 0)


@pytest.fixture(scope="module")
def redis():
    with Redis() as running:
        yield running


@pytest.fixture(scope="module")
def workers(model, redis, undisturbed):
    with (
        Worker("prefill", model, redis, "--max-num-batched-tokens", 24) as prefill,
        Worker("decode", model, redis, *SMALL_POOL) as shared,
        Worker("decode", model, redis, *SMALL_POOL, "--kv-transport", "frames") as framed,
    ):
        yield {"prefill": prefill, "auto": shared, "frames": framed}


@pytest.mark.parametrize("transport", ["auto", "frames"])
async def test_either_transport_gives_the_bits_of_one_process_through_preemption(workers, undisturbed, transport):
    prefill, decode = await workers["prefill"].member(), await workers[transport].member()
    jobs = [
        make_job(tokens(length), 50, prompt_logprobs=scored, cache_salt=transport)
        for length, scored in [(1, 1), (2, None), (16, None), (17, 2), (200, None)]
    ]
    starts = [make_start(job, 2 * at, indices=(0, 1), prefill=prefill.peer) for at, job in enumerate(jobs)]
    async with link_to(decode) as link:
        assert await link.generate(*starts) == undisturbed(*starts)
        short = make_start(make_job(tokens(200), 2, cache_salt=transport), prefill=prefill.peer)
        (again,) = await link.generate(short)
    assert [again] == undisturbed(short) and again.cached_tokens == 192
    await workers[transport].member(lambda member: member.load.preemptions and member.load.blocks_received > 16)
    await workers["prefill"].member(lambda member: member.load.blocks_sent > prefill.load.blocks_sent + 16)
    await workers[transport].idle()
    await workers["prefill"].idle()


async def test_a_worker_frozen_past_its_lease_in_mid_copy_caches_nothing(workers, model, undisturbed):
    decode = workers["auto"]
    member = await decode.member()
    async with (
        Hosted("prefill", model, max_num_batched_tokens=32, enable_prefix_caching=False) as prefill,
        link_to(member, patient=True) as link,
    ):
        start = make_start(make_job(tokens(64), cache_salt="frozen"), prefill=prefill.peer)
        prefill.allow(1)
        await link.start(start)
        transfers = prefill.service._sender._transfers
        await eventually(lambda: any(transfer._acknowledged == 2 for transfer in transfers.values()))
        decode.process.send_signal(signal.SIGSTOP)
        try:
            prefill.allow()  # the last handle now waits in the frozen worker's socket
            await prefill.idle()
            prefill.engine.memory.own[:16] = 0x3F
        finally:
            decode.process.send_signal(signal.SIGCONT)
        await link.read_until(lambda: link.results[0].ended)
        assert link.results.pop(0).failure.member == prefill.peer.id
        start.ClearField("prefill")
        (result,) = await link.generate(start)
    assert [result] == undisturbed(start) and result.cached_tokens == 0


def pools_open_in(worker):
    """Its own is the first."""
    names = []
    for descriptor in sorted(Path(f"/proc/{worker.process.pid}/fd").iterdir(), key=lambda path: int(path.name)):
        with suppress(FileNotFoundError):
            names.append(descriptor.readlink().name)
    return [name for name in names if name.startswith("memfd:cleave-kv-")]


async def test_the_death_of_prefill_fails_only_its_transfers_and_frees_its_pool(workers, undisturbed):
    prefill, decode = await workers["prefill"].member(), workers["frames"]
    async with link_to(await workers["auto"].member()) as link:
        await link.generate(make_start(make_job(tokens(30)), prefill=prefill.peer))
    pool = pools_open_in(workers["prefill"])[0]
    assert pool in pools_open_in(workers["auto"])
    async with link_to(await decode.member()) as link:
        await link.generate(make_start(make_job(tokens(30)), prefill=prefill.peer))
        workers["prefill"].process.send_signal(signal.SIGSTOP)
        await link.start(make_start(make_job(tokens(100, 1)), 1, prefill=prefill.peer))
        local = make_start(make_job(tokens(50, 1)), 2)
        assert await link.generate(local) == undisturbed(local)
        workers["prefill"].process.kill()
        await link.read_until(lambda: link.results[1].ended)
    assert (link.results[1].failure.kind, link.results[1].failure.member) == ("peer_lost", prefill.peer.id)
    await decode.idle()
    await eventually(lambda: pool not in pools_open_in(workers["auto"]))
    decode.process.terminate()
    assert decode.process.wait(60) == 0 and "Traceback" not in decode.log
