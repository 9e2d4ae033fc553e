"""Replies that describe the cluster: its models, its tokenizer and its members."""

from cleave.protocol.replies.shapes import ClusterMember, ModelCard, TokenizerFacts
from cleave.settings import WORKERS
from cleave.v1.cluster_pb2 import Member
from cleave.v1.inference_pb2 import Model, TokenizerInfo


def model_card(model: Model) -> ModelCard:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "cleave",
        "max_model_len": model.max_model_len,
    }


def tokenizer_facts(info: TokenizerInfo) -> TokenizerFacts:
    return {
        **info.special_tokens,
        "tokenizer_class": info.tokenizer_class,
        "chat_template": info.chat_template or None,
        "vocab_size": info.vocab_size,
        "model_max_length": info.max_model_len,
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
    if member.role == "prefill":
        view["blocks_sent"] = load.blocks_sent
    elif member.role == "decode":
        view["blocks_received"] = load.blocks_received
    return view
