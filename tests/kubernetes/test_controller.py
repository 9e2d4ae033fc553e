"""The chart's own controller and Redis run, under a real control plane. The test writes the workers' heartbeats."""

import asyncio
import contextlib
import signal
import threading

import pytest

from cleave.cluster.store import Store, StoreUnreachable
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Load, Member, Peer
from tests.cluster.launch import until
from tests.kubernetes.node import Node

pytestmark = pytest.mark.kubernetes

VALUES = {
    "model": "a/b",
    "prefill": {"replicas": 2, "maxReplicas": 6},
    "decode": {"maxReplicas": 6},
    "controller": {"settings": {"interval": 1, "scale-up-window": 2, "scale-down-window": 4, "target-kv-use": 0.5}},
}


class Heartbeats(threading.Thread):
    """`load` gives each pod's load, or None for a pod that is silent."""

    def __init__(self, node):
        super().__init__()
        self.node, self.load, self.over = node, lambda pod: Load(), False
        self.heard = set()  # the pods whose reports Redis holds

    def run(self):
        asyncio.run(self._beat())

    async def _beat(self):
        namespace = self.node.namespace
        url = f"redis://:{namespace.secret('redis-password')}@{self.node.service('x-cleave-redis')}:6379"
        store = Store(Settings(redis_url=url, cluster_name=f"x-cleave.{namespace.name}"))
        while not self.over:
            for pod in self.node.pods():
                model, _, role = pod.role.rpartition("-")
                if role in ("gateway", "prefill", "decode") and (load := self.load(pod)) is not None:
                    peer = Peer(id=pod.name, address=f"{pod.address}:8100")
                    with contextlib.suppress(StoreUnreachable):
                        await store.beat(Member(peer=peer, role=role, deployment=model, slots=64, load=load))
            with contextlib.suppress(StoreUnreachable):
                self.heard = {member.peer.id for member in await store.members()}
            await asyncio.sleep(0.25)
        await store.close()


@pytest.fixture
def beats(namespace, tmp_path):
    with Node(namespace, tmp_path, runs=lambda role: role in ("controller", "redis")) as node:
        namespace.apply(VALUES)
        until(lambda: namespace.replicas("prefill") == 2 and node.settled(), 300)
        heartbeats = Heartbeats(node)
        heartbeats.start()
        try:
            yield heartbeats
        finally:
            heartbeats.over = True
            heartbeats.join()
        assert not [pod.log for pod in node.history.values() if pod.role == "controller" and "Forbidden" in pod.log]


def kv_of(node, workers, role="decode"):
    """A load that shares the KV of so many workers, at the target of a half, among those that there are."""

    def load(pod):
        held = min(int(490 * workers / max(len(node.pods(role)), 1)), 1000)
        return Load(requests=8, blocks_held=held, blocks_total=1000) if pod.role == role else Load()

    return load


def said(namespace, reason, words):
    events = namespace.items("events")
    return any(each["reason"] == reason and words in each["message"] for each in events)


def lease(namespace):
    return namespace.get("leases/x-cleave-controller")["spec"]


def wait_rounds(namespace, count):
    seen = set()
    until(lambda: seen.add(lease(namespace)["renewTime"]) or len(seen) > count)


def test_it_scales_up_survives_an_upgrade_and_removes_the_idlest(namespace, beats):
    node, kv = beats.node, kv_of(beats.node, 4)
    beats.load = lambda pod: Load(requests=9, queued_tokens=50_000) if pod.role == "prefill" else kv(pod)
    until(lambda: namespace.replicas("prefill") == 6 and namespace.replicas("decode") >= 4)
    until(lambda: said(namespace, "ScaledUp", "KV use is") and said(namespace, "ScaledUp", "prompt tokens are queued"))
    until(lambda: said(namespace, "ScalingLimited", "the maximum is 6"))

    beats.load = kv
    until(lambda: (namespace.replicas("prefill"), namespace.replicas("decode")) == (2, 4) and node.settled())
    generation = namespace.get("deployments/x-cleave-decode")["metadata"]["generation"]
    namespace.apply(VALUES | {"revision": "next"})
    upgraded = namespace.get("deployments/x-cleave-decode")
    assert (upgraded["spec"]["replicas"], upgraded["metadata"]["generation"]) == (4, generation + 1)
    until(node.settled)

    # Left to itself, a ReplicaSet would keep its oldest pods.
    busy = {pod.name for pod in node.pods("decode")[-2:]}
    beats.load = lambda pod: Load(requests=3, blocks_held=450, blocks_total=1000) if pod.name in busy else Load()
    until(lambda: namespace.replicas("decode") == 2 and node.settled())
    assert {pod.name for pod in node.pods("decode")} == busy
    assert said(namespace, "ScaledDown", "Scaled decode")


def test_a_model_that_is_added_gets_the_gpus_of_an_idle_one_within_the_budget(namespace, beats):
    settings = VALUES["controller"]["settings"] | {"gpu-budget": 5}
    values = VALUES | {"decode": {"gpus": 1, "maxReplicas": 6}, "controller": {"settings": settings}}
    namespace.apply(values)
    until(beats.node.settled)
    beats.load = kv_of(beats.node, 6)
    until(lambda: namespace.replicas("decode") == 5 and said(namespace, "ScalingLimited", "budget of 5 GPUs"))

    namespace.apply(values | {"models": [{"name": "new", "model": "c/d", "decode": {"gpus": 2}}]})
    until(lambda: (namespace.replicas("decode"), namespace.replicas("new-decode")) == (3, 1))
    beats.load = kv_of(beats.node, 6, "new-decode")
    until(lambda: (namespace.replicas("decode"), namespace.replicas("new-decode")) == (1, 2))


@pytest.mark.parametrize("workers", [2, 5])  # one of five is too few to make the load stale
def test_it_holds_still_while_workers_are_silent(namespace, beats, workers):
    def generation():
        return namespace.get("deployments/x-cleave-decode")["metadata"]["generation"]

    def steady():
        """A silent pod's last report stands for some seconds. One from before the others came would scale up."""
        before = generation()
        wait_rounds(namespace, 4)
        return generation() == before and namespace.replicas("decode") == workers and beats.node.settled()

    beats.load = kv_of(beats.node, workers)
    until(steady)
    silent, before = beats.node.pods("decode")[0], generation()
    busy = Load(requests=8, blocks_held=490, blocks_total=1000)
    beats.load = lambda pod: None if pod is silent else busy if pod.role == "decode" else Load()
    until(lambda: silent.name not in beats.heard)
    beats.load = lambda pod: None if pod is silent else Load()
    wait_rounds(namespace, 10)
    assert generation() == before
    beats.load = lambda pod: Load()
    until(lambda: namespace.replicas("decode") == 1)


def test_leadership_passes_from_a_frozen_leader_and_from_one_that_stops(namespace, beats):
    first = lease(namespace)
    leader, standby = sorted(beats.node.pods("controller"), key=lambda pod: first["holderIdentity"] not in pod.log)
    assert "Leading" not in standby.log or first["leaseTransitions"]

    leader.process.send_signal(signal.SIGSTOP)
    until(lambda: lease(namespace)["holderIdentity"] != first["holderIdentity"])
    leader.process.send_signal(signal.SIGCONT)
    beats.load = kv_of(beats.node, 2)
    until(lambda: "Scaled decode from 1 to 2" in standby.log)
    assert "Scaled decode" not in leader.log

    namespace.call("PATCH", "deployments/x-cleave-controller/scale", {"spec": {"replicas": 0}})
    until(lambda: leader.exit_code == standby.exit_code == 0)
    assert not lease(namespace).get("holderIdentity")
