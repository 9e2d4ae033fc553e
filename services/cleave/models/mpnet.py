"""MPNet: BERT's layers without segments, and with one relative position bias for all of them."""

from dataclasses import replace

import numpy as np

from cleave.models.bert import AttentionNames, Bert
from cleave.models.weights import Weights
from cleave.ops.base import Attention, Floats

_BUCKETS = 32  # half for keys before the query, and half for those after it
_EXACT = 8  # shorter distances have a bucket each


class MPNet(Bert):
    prefix = "mpnet"
    names = AttentionNames("attn", ("q", "k", "v"), "attn.o", "LayerNorm")

    def segment_table(self, tables: Weights) -> Floats:
        return np.zeros((1, self.config.hidden_size), np.float32)

    def make_attention(self, encoder: Weights) -> Attention:
        reach = self.config.context - 1
        table = encoder.array("relative_attention_bias.weight", _BUCKETS, self.config.heads)
        bias = table[[_bucket(distance) for distance in range(-reach, reach + 1)]].T.ravel()
        return replace(super().make_attention(encoder), bias=encoder.ops.tensors.from_numpy(bias), reach=reach)


def _bucket(distance: int) -> int:
    """Of a key that lies so far after its query. Past the exact ones, two buckets go to each doubling."""
    size = abs(distance)
    if size >= _EXACT:
        size = min(_EXACT + (size**2 // _EXACT**2).bit_length() - 1, _BUCKETS // 2 - 1)
    return size + _BUCKETS // 2 * (distance > 0)
