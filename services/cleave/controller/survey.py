"""Joins what Kubernetes says of the pods with what the members say of themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

from cleave.controller.demand import DecodeLoad, PrefillLoad
from cleave.controller.policy import Fleet
from cleave.controller.settings import FleetSpec
from cleave.v1.cluster_pb2 import Load, Member

# A few pods are always between a crash and its notice. With fewer than this share heard, the registry is at fault.
_HEARD = 0.8


@dataclass(frozen=True)
class Pod:
    name: str
    address: str = ""
    ready: bool = False
    leaving: bool = False
    version: str = ""  # the hash of its template
    cost: int = 0  # of deleting it: a ReplicaSet removes the cheapest first


@dataclass(frozen=True)
class Workload:
    replicas: int
    pods: Sequence[Pod]


class Survey:
    """Of one fleet. `members` are the whole cluster's, or None when Redis cannot be reached."""

    def __init__(self, spec: FleetSpec, workload: Workload, members: Sequence[Member] | None) -> None:
        self._role, self._workload, self._members = spec.role, workload, members
        self._gateways = [
            member.deployment_loads.get(spec.model, Load()) if spec.model else member.load
            for member in members or ()
            if member.role == "gateway"
        ]
        self._workers = self._by_pod()
        ready = [pod for pod in workload.pods if pod.ready and not pod.leaving]
        self._ready, self._heard = len(ready), sum(pod in self._workers for pod in ready)

    def staleness(self) -> str:
        """Why the load cannot be trusted. Empty when it can."""
        if self._members is None:
            return "Redis is unreachable"
        if not self._ready:
            return "no pod is ready"
        if self._heard < _HEARD * self._ready:
            return f"only {self._heard} of {self._ready} ready pods report their load"
        return "" if self._gateways else "no gateway reports its load"

    def fleet(self) -> Fleet:
        pods = self._workload.pods
        return Fleet(
            replicas=self._workload.replicas,
            load=None if self.staleness() else self._load(),
            leaving=sum(pod.leaving for pod in pods),
            rolling=len({pod.version for pod in pods if not pod.leaving}) > 1,
            silent=self._ready - self._heard,
        )

    def costs(self, replicas: int) -> dict[str, int]:
        """The deletion costs to change, by pod, so that shrinking to `replicas` takes the idlest."""

        def work(pod: Pod) -> tuple[int, ...]:
            if pod not in self._workers:
                return (-1,)
            load = self._workers[pod].load
            return load.requests, load.queued_tokens, load.blocks_held, load.blocks_cached

        pods = sorted((pod for pod in self._workload.pods if not pod.leaving), key=work)
        going = max(len(pods) - replicas, 0)
        costs = {pod: min(place - going, 0) for place, pod in enumerate(pods)}
        return {pod.name: cost for pod, cost in costs.items() if cost != pod.cost}

    def _by_pod(self) -> dict[Pod, Member]:
        pods = {pod.address: pod for pod in self._workload.pods if not pod.leaving}
        return {
            pod: member
            for member in sorted(self._members or (), key=lambda member: member.started)  # a restarted one's newest
            if member.role == self._role and not member.draining
            if (pod := pods.get(member.peer.address.rpartition(":")[0].strip("[]")))
        }

    def _load(self) -> PrefillLoad | DecodeLoad:
        workers = list(self._workers.values())
        if self._role == "prefill":
            return PrefillLoad.of(workers, self._gateways)
        own = {worker.deployment for worker in workers}
        elsewhere = sum(
            member.load.requests
            for member in self._members or ()
            if member.deployment in own
            if member.role == "prefill" or (member.role == "decode" and member.draining)
        )
        return DecodeLoad.of(workers, self._gateways, elsewhere)
