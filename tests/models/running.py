"""Runs a model on token ids, with no engine around it."""

from itertools import pairwise

import numpy as np

from cleave.checkpoint.source import open_checkpoint
from cleave.models.loading import load_model
from cleave.ops.base import Batch
from cleave.resources.backend import make_ops
from cleave.settings import Settings

BOTH_OPS = ("reference", "tuned")
CHUNK = 256


class Runner:
    def __init__(self, model, ops="reference", *, group=None, **flags):
        settings = Settings(model=str(model), ops=ops, **flags)
        self.checkpoint = open_checkpoint(settings, weights=True)
        self.ops = make_ops(settings, self.checkpoint.key, role="offline", group=group)
        self.model = load_model(self.checkpoint, self.ops, settings)

    def logprobs(self, prompt, reply):
        """[reply tokens, vocabulary]: the prompt goes in chunks, then the reply one token at a time."""
        layout, tokens = self.model.layout, np.array([*prompt, *reply], np.int32)
        blocks = -(-len(tokens) // layout.block_size)
        cache = self.ops.tensors.kv_cache(np.zeros((blocks, layout.block_bytes), np.uint8), layout)
        table = np.arange(blocks, dtype=np.int32)[None, ::-1].copy()
        rows = []
        for start, stop in pairwise([*range(0, len(prompt), CHUNK), *range(len(prompt), len(tokens))]):
            positions = np.arange(start, stop, dtype=np.int32)
            batch = Batch(tokens[start:stop], positions, _ints(0, stop - start), table, _ints(stop - start - 1))
            hidden = self.model.forward(batch, cache)
            if stop >= len(prompt):
                logits = self.ops.tensors.to_numpy(self.model.logits(hidden))[0].astype(np.float64)
                rows.append(logits - np.logaddexp.reduce(logits))
        return np.stack(rows)

    def encode(self, texts):
        """An encoder's hidden states for each list of token ids, computed in one batch."""
        starts = _ints(0, *np.cumsum([len(text) for text in texts]))
        positions = np.concatenate([np.arange(len(text), dtype=np.int32) for text in texts])
        no_blocks, every_row = np.zeros((len(texts), 0), np.int32), np.arange(starts[-1], dtype=np.int32)
        batch = Batch(_ints(*np.concatenate(texts)), positions, starts, no_blocks, every_row)
        hidden = self.model.forward(batch, np.zeros(starts[-1], np.int32))
        return np.split(self.ops.tensors.to_numpy(hidden).copy(), starts[1:-1])


def _ints(*values):
    return np.array(values, np.int32)
