"""A handle is checked before any block is read by it."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.kv.handles import Delivery, TransferError, write_handle
from cleave.kv.host import HostMemory
from cleave.kv.memory import Shard, Source
from cleave.v1.prefill_pb2 import Acknowledgement, Handle, Lease
from tests.kv.pools import BLOCK_BYTES, HEADS, host_group, layout_of, random_blocks

(SENDER,) = host_group(1)
SOURCE, PLACE = SENDER.own, SENDER.place
SOURCE[:] = random_blocks(6)
LEASE = Lease(id=b"lease", pool=PLACE)
RESERVED = [4, 1, 2]
either_transport = pytest.mark.parametrize("frames", [False, True])


def receive(frames, lease=LEASE, descriptor=PLACE.descriptor):
    memory = HostMemory(layout_of(HEADS), 5, shared=False)
    source = None if frames else Source(6, [Shard(range(HEADS), descriptor)])
    return Delivery(lease, "print", source, memory, 7, RESERVED), memory.own


def send(frames, first_block=7, blocks=(5, 0)):
    return [bytes(part) for part in write_handle(LEASE, "print", first_block, blocks, SENDER if frames else None)]


@either_transport
def test_blocks_land_in_the_reserved_places(frames):
    delivery, memory = receive(frames)
    delivery.take(send(frames))
    assert not delivery.complete
    assert Acknowledgement.FromString(delivery.acknowledgement()) == Acknowledgement(
        lease=b"lease", next_block=9, frames=frames, lanes=1, handle_blocks=0 if frames else (16 << 20) // BLOCK_BYTES
    )
    delivery.take(send(frames, 9, [3]))
    assert delivery.complete
    assert (memory[RESERVED] == SOURCE[[5, 0, 3]]).all() and not memory[[0, 3]].any()


@either_transport
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lease": b"other"}, "another lease"),
        ({"pool": b"other"}, "another lease"),
        ({"fingerprint": "other"}, "another fingerprint"),
        ({"first_block": 8}, "out of order"),
        ({"blocks": []}, "does not fit"),
        ({"blocks": [0, 1, 2, 3]}, "does not fit"),
        ({"blocks": [0, 6]}, "outside its pool"),
        ({"checksums": [1]}, "number of frames"),
    ],
)
def test_a_wrong_handle_copies_nothing(frames, fields, cause):
    delivery, memory = receive(frames)
    head, *rest = send(frames)
    handle = Handle.FromString(head)
    handle.ClearField(*fields)
    handle.MergeFrom(Handle(**fields))
    with pytest.raises(TransferError, match=cause):
        delivery.take([handle.SerializeToString(), *rest])
    assert not memory.any()


def test_a_lease_that_overstates_its_pool_is_caught():
    lease = Lease(id=b"lease", pool=PLACE)
    lease.pool.blocks = 100
    with pytest.raises(TransferError, match="outside its pool"):
        receive(False, lease)[0].take(send(False, blocks=[6]))


def test_a_pool_that_has_shrunk_is_caught():
    (sender,) = host_group(1)
    os.ftruncate(sender.place.descriptor, BLOCK_BYTES)
    with pytest.raises(TransferError, match="shrunk"):
        receive(False, descriptor=sender.place.descriptor)[0].take(send(False))


def test_damaged_short_and_swapped_frames_copy_nothing():
    head, first, second = send(True)
    for frames in ([first, second[:-1] + bytes([second[-1] ^ 1])], [first, second[:-1]], [second, first]):
        delivery, memory = receive(True)
        with pytest.raises(TransferError, match="checksum"):
            delivery.take([head, *frames])
        assert not memory.any()


@either_transport
@settings(max_examples=400)
@given(part=st.integers(0, 2), at=st.integers(0, 70), cut=st.integers(0, 70), noise=st.binary(max_size=12))
def test_a_mangled_message_is_refused_or_copies_whole_blocks(frames, part, at, cut, noise):
    delivery, memory = receive(frames)
    message = send(frames)
    part %= len(message)
    message[part] = message[part][:at] + noise + message[part][at + cut :]
    try:
        delivery.take(message)
    except TransferError:
        assert not memory.any()
    else:
        assert not memory[[0, 3]].any()
        assert memory[4].tolist() in (SOURCE[5:] if frames else SOURCE).tolist()
