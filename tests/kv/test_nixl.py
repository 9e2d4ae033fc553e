"""NIXL over TCP, between network namespaces of these tests' own. Needs the nixl extra, root and iproute2."""

import contextlib
import ctypes
import importlib.util
import logging
import os
import signal
import sys
from functools import partial

import pytest

from cleave.errors import StartupError
from cleave.kv.host import HostMemory
from cleave.kv.receiver import KVReceiver
from cleave.kv.transports.base import TransferError
from cleave.ops.base import KVLayout
from cleave.settings import Settings
from tests.chaos import test_partition as hosts
from tests.chaos.site import SECRET
from tests.cluster.launch import CLEAVE, SMOL, ClusterApi, Process, Redis, until
from tests.kv.ends import FINGERPRINT, FarSender, pinned, random_pool
from tests.workers import eventually

LAYOUT, BLOCKS = KVLayout.uniform(8, 4, 64, 16), 160  # 20 MiB: three handles
POOL, ALL = random_pool(LAYOUT, BLOCKS), range(BLOCKS)
NIXL = Settings(kv_transport="nixl", bind_host=hosts.ADDRESSES["prefill"], cluster_secret="the secret of these tests")


def with_nixl(test):
    for mark in (*hosts.pytestmark, pytest.mark.skipif(not importlib.util.find_spec("nixl_cu12"), reason="no nixl")):
        test = mark(test)
    return test


def enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def far_sender(settings=NIXL, shards=1):
    return FarSender(settings, LAYOUT, BLOCKS, shards=shards, enter=partial(enter, hosts.host("prefill")))


@contextlib.asynccontextmanager
async def receiving(memory):
    """In the namespace "decode", with the threads that are started from here on."""
    os.environ["UCX_TLS"] = "tcp"  # the namespaces still share their memory
    with hosts.network():
        enter(hosts.host("decode"))
        receiver = KVReceiver(NIXL, memory)
        try:
            yield receiver
        finally:
            await receiver.close()
            del os.environ["UCX_TLS"]


async def chosen(receiver):
    return [(await route.opened)[0].name for route in receiver._routes.values()]


def test_without_the_extra_start_up_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl_cu12", None)
    monkeypatch.delitem(sys.modules, "cleave.kv.transports.nixl", raising=False)
    with pytest.raises(StartupError, match=r"cleave-serve\[nixl\]"):
        KVReceiver(NIXL, HostMemory(LAYOUT, 1, shared=False))


@with_nixl
@pytest.mark.parametrize("shards", [1, 2])
async def test_blocks_cross_the_network_to_their_places(shards):
    async with receiving(memory := HostMemory(LAYOUT, BLOCKS, shared=False)) as receiver:
        with far_sender(shards=shards) as sender:
            assert isinstance(await sender.send(receiver, ALL[1:], ALL[:0:-1]), float)
            assert await chosen(receiver) == ["nixl"]
    assert (memory.own[:0:-1] == POOL[1:]).all() and not memory.own[0].any()


@with_nixl
async def test_a_sender_that_was_not_asked_to_shows_no_pool_and_sends_frames(caplog):
    caplog.set_level(logging.INFO)
    async with receiving(memory := HostMemory(LAYOUT, BLOCKS, shared=False)) as receiver:
        with far_sender(NIXL.changed(kv_transport="auto")) as sender:
            await sender.send(receiver, ALL, ALL)
            assert await chosen(receiver) == ["frames"]
    assert (memory.own == POOL).all() and "not started with --kv-transport nixl" in caplog.text


@with_nixl
@pytest.mark.parametrize("fault", ["frozen", "cut off", "killed"])
async def test_a_read_that_is_given_up_never_reaches_the_pool(monkeypatch, fault):
    from cleave.kv.transports.nixl import _SLOTS, Nixl

    async with receiving(memory := HostMemory(LAYOUT, BLOCKS, shared=False)) as receiver:
        nixl, pull = receiver._transports[0], Nixl._pull
        with far_sender() as sender:
            await sender.send(receiver, ALL[:1], ALL[:1])
            strike, heal = {
                "frozen": (partial(os.kill, sender.process.pid, each) for each in (signal.SIGSTOP, signal.SIGCONT)),
                "cut off": (partial(hosts.isolate_workers, cut) for cut in (True, False)),
                "killed": (lambda: (sender.process.kill(), sender.process.join()), None),
            }[fault]
            with monkeypatch.context() as patch, pytest.raises(TransferError, match="NIXL has"):
                patch.setattr(Nixl, "_pull", lambda *given: (strike(), pull(*given)))
                await receiver.receive(sender.peer, await sender.lease(ALL), FINGERPRINT, pinned(ALL))
            memory.own[:] = 0
            if heal:
                assert len(nixl._slots) == _SLOTS - 1
                heal()
                (read,) = nixl._reads.values()
                await eventually(lambda: read.slot.view()[: POOL[0].size].tobytes() == POOL[0].tobytes())
                assert isinstance(await sender.verdict(), TransferError) and not memory.own.any()
                await sender.send(receiver, ALL, ALL)
                assert (memory.own == POOL).all()
        await eventually(lambda: not nixl._known)
        assert len(nixl._slots) == _SLOTS


@with_nixl
def test_a_cluster_gives_the_same_bits_by_nixl_as_without_a_transfer(smol):
    with hosts.network(), contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(host=hosts.ADDRESSES["front"], password="pw"))
        env = SECRET | {"CLEAVE_REDIS_URL": redis.url, "CLEAVE_MODEL": str(smol), "CLEAVE_SERVED_MODEL_NAME": SMOL}
        env |= {"CLEAVE_GRACE_PERIOD": "1", "CLEAVE_KV_TRANSPORT": "nixl", "UCX_TLS": "tcp", "CLEAVE_THREADS": "1"}

        def start(role):
            name = role if role in hosts.ADDRESSES else "front"
            command = ["ip", "netns", "exec", hosts.host(name), *CLEAVE, role, "--bind-host", hosts.ADDRESSES[name]]
            return stack.enter_context(Process(command, env))

        def complete(salt):
            extra = {"cache_salt": salt, "return_token_ids": True, "ignore_eos": True}
            return api.client.completions.create(
                model=SMOL, prompt=list(range(100, 500)), max_tokens=8, seed=5, logprobs=1, extra_body=extra
            ).choices[0]

        *_, decode = map(start, ("gateway", "preprocessor", "postprocessor", "decode"))
        (api := ClusterApi()).connect("http://127.0.0.1:8000")
        until(api.healthy, 600)
        expected, prefill = complete("alone"), start("prefill")
        until(lambda: api.members("prefill"), 600)
        until(lambda: complete(os.urandom(4).hex()) == expected and api.members("decode")[0]["blocks_received"])
        assert "cannot come by nixl" not in decode.log and "neither encrypts" in prefill.log
        api.wait_idle()
    assert decode.process.returncode == prefill.process.returncode == 0
