"""Prefill and decode on hosts of their own, with the network cut between them. Needs root and iproute2."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.site import SECRET
from tests.cluster.launch import CLEAVE, SMOL, ClusterApi, Process, Redis, until

pytestmark = [
    pytest.mark.chaos,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"),
]

ADDRESSES = {"front": "10.77.0.1", "prefill": "10.77.0.2", "decode": "10.77.0.3"}


def host(name):
    return f"cleave-{os.getpid()}-{name}"


def ip(name, command):
    subprocess.run(["ip", "-n", host(name), *command.split()], check=True)


@contextlib.contextmanager
def network():
    """Three namespaces on one bridge, with this thread in the front one. The machine's own network is not touched."""
    setns = ctypes.CDLL(None).setns
    with contextlib.ExitStack() as stack:
        for name in ADDRESSES:
            subprocess.run(["ip", "netns", "add", host(name)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host(name)])
            ip(name, "link set lo up")
        ip("front", "link add eth0 type bridge")
        for name in ("prefill", "decode"):
            ip("front", f"link add to-{name} master eth0 up type veth peer name eth0 netns {host(name)}")
        for name, address in ADDRESSES.items():
            ip(name, f"address add {address}/24 dev eth0")
            ip(name, "link set eth0 up")
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{host('front')}") as front:
            assert setns(front.fileno(), 0) == 0
            try:
                yield
            finally:
                setns(own.fileno(), 0)


def isolate_workers(cut):
    """Two isolated ports of a bridge lose each other's packets without a word. Both still reach the front."""
    for name in ("prefill", "decode"):
        ip("front", f"link set to-{name} type bridge_slave isolated {'on' if cut else 'off'}")


def test_a_partition_in_mid_transfer_changes_no_token(smol):
    with network(), contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(host=ADDRESSES["front"], password="pw"))
        env = SECRET | {"CLEAVE_REDIS_URL": redis.url, "CLEAVE_MODEL": str(smol), "CLEAVE_KV_TRANSPORT": "frames"}
        env |= {"CLEAVE_SERVED_MODEL_NAME": SMOL, "CLEAVE_GRACE_PERIOD": "1"}
        gateway = stack.enter_context(Process([*CLEAVE, "gateway"], env))
        for role in ("preprocessor", "postprocessor", "prefill", "decode"):
            name = role if role in ADDRESSES else "front"
            command = ["ip", "netns", "exec", host(name), *CLEAVE, role, "--bind-host", ADDRESSES[name]]
            stack.enter_context(Process(command, env))
        api = ClusterApi()
        api.connect("http://127.0.0.1:8000")
        until(lambda: api.healthy() and api.members("prefill"), 600)

        def complete(salt):
            extra = {"cache_salt": salt, "return_token_ids": True, "ignore_eos": True}
            reply = api.client.completions.create(
                model=SMOL, prompt=list(range(100, 3100)), max_tokens=16, seed=5, logprobs=1, extra_body=extra
            )
            return reply.choices[0]

        def count(role, name):
            return api.members(role)[0][name]

        expected = complete("whole")
        api.wait_idle()
        sent, received = count("prefill", "blocks_sent"), count("decode", "blocks_received")
        assert sent == received == 188

        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(complete, "cut")
            until(lambda: 0 < count("prefill", "queued_tokens") < 2400)
            isolate_workers(cut=True)
            assert reply.result() == expected
        assert "was lost" in gateway.log or "stalled" in gateway.log
        api.wait_idle()
        assert count("decode", "blocks_received") == received  # half a KV transfer counts for nothing

        isolate_workers(cut=False)
        until(lambda: complete(os.urandom(4).hex()) == expected and count("decode", "blocks_received") > received, 300)
        api.wait_idle()
