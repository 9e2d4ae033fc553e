"""Drives a postprocessor with chosen tokens, and adds its deltas up as a client would."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

from cleave.checkpoint.source import open_checkpoint
from cleave.postprocessor.core import Postprocessor
from cleave.postprocessor.stream import ReplyStream
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.decode_pb2 import Output
from cleave.v1.inference_pb2 import LENGTH, STOP
from cleave.v1.job_pb2 import Choice, Job

MARKERS = ("<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>")
IMAGE_TOKENS = 8


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    call_ids: list = field(default_factory=list)
    parts: list = field(default_factory=list)  # a text, or an image's token ids
    token_ids: list = field(default_factory=list)
    finish: int = 0
    stop_string: str = ""
    reasoning_tokens: int = 0


def add_up(deltas):
    reply = Reply()
    for delta in deltas:
        assert not reply.finish
        reply.text += delta.text
        reply.reasoning += delta.reasoning
        reply.token_ids += delta.token_ids
        reply.finish, reply.stop_string = delta.finish_reason, delta.stop_string
        reply.reasoning_tokens += delta.reasoning_tokens
        for call in delta.tool_calls:
            first = call.index == len(reply.calls)
            assert bool(call.id) == bool(call.name) == first
            if first:
                reply.calls.append([call.name, ""])
                reply.call_ids.append(call.id)
            reply.calls[call.index][1] += call.arguments
        for part in delta.parts:
            if part.HasField("image"):
                reply.parts.append(list(part.image.token_ids))
            elif reply.parts and isinstance(reply.parts[-1], str):
                reply.parts[-1] += part.text
            else:
                reply.parts.append(part.text)
    return reply


def write_model(folder, write_tokenizer, *, context=64, **tokens):
    """A checkpoint with a tokenizer and no real weights. Its last IMAGE_TOKENS ids are unknown to the tokenizer."""
    size = write_tokenizer(folder, **tokens) + IMAGE_TOKENS
    shape = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = {"model_type": "llama", "vocab_size": size, "max_position_embeddings": context, **dict.fromkeys(shape, 2)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return open_checkpoint(Settings(model=str(folder), cache_dir=folder / "cache"), weights=False)


class Replier:
    def __init__(self, checkpoint, *, in_parts=False):
        size = checkpoint.config.vocab_size
        self.checkpoint = checkpoint
        self.image_ids = list(range(size - IMAGE_TOKENS, size))
        parts = {"enable_mm_output": True, "image_token_ids": f"{self.image_ids[0]}-{size - 1}"} if in_parts else {}
        self.postprocessor = Postprocessor(Settings(**parts), checkpoint)
        self.tokenizer = load_tokenizer(checkpoint)
        self.end = self.tokenizer.end_ids[0]

    def encode(self, *pieces):
        """Each piece is a text, a token id, or bytes to be spelled one token each."""
        token_ids = []
        for piece in pieces:
            if isinstance(piece, str):
                token_ids += self.tokenizer.encode_continuation(piece)
            elif isinstance(piece, bytes):
                token_ids += [self.tokenizer.token_bytes.index(bytes([byte])) for byte in piece]
            else:
                token_ids.append(piece)
        return token_ids

    def open(self, job, choice):
        stream = ReplyStream(self.postprocessor.rules(job), choice)
        if choice.token_ids:
            list(stream.catch_up(Output()))
        return stream

    def deltas(self, token_ids, *, cuts=None, replayed=0, choice=0, **job):
        """One token to a step unless `cuts` says otherwise. With no end token, the reply ends for its length."""
        job = Job(**job)
        stream = self.open(job, Choice(index=choice, token_ids=token_ids[:replayed]))
        stopped = token_ids[-1] in (self.end, *job.sampling.stop_token_ids)
        inner = range(len(token_ids)) if cuts is None else sorted(set(cuts))
        edges = [replayed, *(cut for cut in inner if replayed < cut < len(token_ids)), len(token_ids)]
        deltas = []
        for start, end in pairwise(edges):
            finish = (STOP if stopped else LENGTH) if end == len(token_ids) else 0
            deltas.append(stream.feed(Output(token_ids=token_ids[start:end], finish_reason=finish)))
            if deltas[-1].finish_reason:
                break
        return deltas

    def reply(self, *pieces, ended=True, **job):
        return add_up(self.deltas(self.encode(*pieces) + [self.end] * ended, **job))
