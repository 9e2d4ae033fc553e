"""Pools of random blocks, whole or in the shards of a group."""

import numpy as np

from cleave.kv.host import HostMemory
from cleave.ops.base import KVLayout
from cleave.v1.prefill_pb2 import Handle

LAYERS, HEADS, HEAD_BYTES = 3, 4, 2 * 16 * 6 * 2
BLOCK_BYTES = LAYERS * HEADS * HEAD_BYTES
# The KV heads of each rank. With eight ranks, each head is held twice.
SPLITS = {1: [(0, 4)], 2: [(0, 2), (2, 2)], 4: [(0, 1), (1, 1), (2, 1), (3, 1)], 8: [(r // 2, 1) for r in range(8)]}


def layout_of(heads):
    return KVLayout.uniform(LAYERS, heads, head_size=6, block_size=16)


def random_blocks(count, seed=0):
    return np.random.default_rng(seed).integers(1, 256, (count, BLOCK_BYTES), np.uint8)


def heads_in(blocks, first, count):
    """What a rank with these heads holds of whole blocks."""
    return blocks.reshape(len(blocks), LAYERS, HEADS, -1)[:, :, first : first + count].reshape(len(blocks), -1)


def pull(transport, place, theirs, blocks):
    with transport.open(place) as copy:
        copy(Handle(blocks=theirs), [], blocks)


def host_group(size, blocks=6):
    """Each rank's memory. The first has joined the others."""
    ranks = [HostMemory(layout_of(heads), blocks, first_head=first, shared=True) for first, heads in SPLITS[size]]
    for rank in ranks[1:]:
        ranks[0].join(rank.place)
    return ranks
