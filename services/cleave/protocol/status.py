"""Replies that describe the cluster: its models, its members and its health."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from cleave.settings import WORKERS
from cleave.v1.cluster_pb2 import Member
from cleave.v1.inference_pb2 import Model


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    # For a LoRA adapter, its base model.
    parent: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ClusterMember(TypedDict):
    id: str
    role: str
    host: str
    pid: int
    state: Literal["ready", "draining", "limited", "unusable"]
    # Why it is limited or unusable.
    problem: NotRequired[str]
    started: int
    requests: int
    model: NotRequired[str]
    fingerprint: NotRequired[str]
    slots: NotRequired[int]
    queued_tokens: NotRequired[int]
    preemptions: NotRequired[int]
    blocks_held: NotRequired[int]
    blocks_cached: NotRequired[int]
    blocks_total: NotRequired[int]
    blocks_sent: NotRequired[int]
    blocks_received: NotRequired[int]
    # By tier.
    hit_tokens: NotRequired[dict[str, int]]
    fetched_bytes: NotRequired[dict[str, int]]
    # By reason.
    computed_tokens: NotRequired[dict[str, int]]


class ClusterView(TypedDict):
    members: list[ClusterMember]


class Health(TypedDict):
    status: Literal["ok"]


def model_card(model: Model) -> ModelCard:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "cleave",
        "max_model_len": model.max_model_len,
        "parent": model.parent or None,
    }


def cluster_member(member: Member) -> ClusterMember:
    load = member.load
    view: ClusterMember = {
        "id": member.peer.id,
        "role": member.role,
        "host": member.host,
        "pid": member.pid,
        "state": "draining" if member.draining else "ready",
        "started": member.started,
        "requests": load.requests,
    }
    if member.model:
        view["model"] = member.model
    if member.problem and not member.draining:
        view["state"], view["problem"] = "limited" if member.limited else "unusable", member.problem
    if member.role in WORKERS:
        view["fingerprint"] = member.fingerprint
        view["slots"] = member.slots
        view["queued_tokens"] = load.queued_tokens
        view["preemptions"] = load.preemptions
        view["blocks_held"] = load.blocks_held
        view["blocks_cached"] = load.blocks_cached
        view["blocks_total"] = load.blocks_total
        view["blocks_sent"] = load.blocks_sent
        view["blocks_received"] = load.blocks_received
        view["hit_tokens"] = dict(load.hit_tokens)
        view["fetched_bytes"] = dict(load.fetched_bytes)
        view["computed_tokens"] = dict(load.computed_tokens)
    return view
