"""Joins what Kubernetes says of the pods with what the members say of themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cleave.controller.demand import DecodeLoad, PrefillLoad
from cleave.controller.policy import Fleet
from cleave.v1.cluster_pb2 import Member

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
    """`members` is None when Redis cannot be reached."""

    def __init__(self, workloads: Mapping[str, Workload], members: Sequence[Member] | None) -> None:
        self._workloads = workloads
        self._members = members
        self._gateways = [member for member in members or () if member.role == "gateway"]
        self._workers = {role: self._by_pod(role) for role in workloads}

    def staleness(self, role: str) -> str:
        """Why the role's load cannot be trusted. Empty when it can."""
        if self._members is None:
            return "Redis is unreachable"
        ready, heard = self._count(role)
        if not ready:
            return "no pod is ready"
        if heard < _HEARD * ready:
            return f"only {heard} of {ready} ready pods report their load"
        return "" if self._gateways else "no gateway reports its load"

    def fleet(self, role: str) -> Fleet:
        workload, (ready, heard) = self._workloads[role], self._count(role)
        return Fleet(
            replicas=workload.replicas,
            load=None if self.staleness(role) else self._load(role),
            leaving=sum(pod.leaving for pod in workload.pods),
            rolling=len({pod.version for pod in workload.pods if not pod.leaving}) > 1,
            silent=ready - heard,
        )

    def costs(self, role: str, replicas: int) -> dict[str, int]:
        """The deletion costs to change, by pod, so that shrinking to `replicas` takes the idlest."""
        workers = self._workers[role]

        def work(pod: Pod) -> tuple[int, ...]:
            if pod not in workers:
                return (-1,)
            load = workers[pod].load
            return load.requests, load.queued_tokens, load.blocks_held, load.blocks_cached

        pods = sorted((pod for pod in self._workloads[role].pods if not pod.leaving), key=work)
        going = max(len(pods) - replicas, 0)
        costs = {pod: min(place - going, 0) for place, pod in enumerate(pods)}
        return {pod.name: cost for pod, cost in costs.items() if cost != pod.cost}

    def _count(self, role: str) -> tuple[int, int]:
        """The ready pods, and those of them that report."""
        ready = [pod for pod in self._workloads[role].pods if pod.ready and not pod.leaving]
        return len(ready), sum(pod in self._workers[role] for pod in ready)

    def _by_pod(self, role: str) -> dict[Pod, Member]:
        pods = {pod.address: pod for pod in self._workloads[role].pods if not pod.leaving}
        return {
            pod: member
            for member in sorted(self._members or (), key=lambda member: member.started)  # a restarted one's newest
            if member.role == role and not member.draining
            if (pod := pods.get(member.peer.address.rpartition(":")[0].strip("[]")))
        }

    def _load(self, role: str) -> PrefillLoad | DecodeLoad:
        workers = list(self._workers[role].values())
        if role == "prefill":
            return PrefillLoad.of(workers, self._gateways)
        elsewhere = sum(
            member.load.requests
            for member in self._members or ()
            if member.role == "prefill" or (member.role == "decode" and member.draining)
        )
        return DecodeLoad.of(workers, self._gateways, elsewhere)
