"""A handle is checked before any block is read by it."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.kv.handles import read_handle
from cleave.kv.host import HostMemory
from cleave.kv.transports.base import TransferError
from cleave.kv.transports.frames import Frames
from cleave.kv.transports.shared_memory import SharedMemory
from cleave.v1.prefill_pb2 import Handle, Lease
from tests.kv.pools import BLOCK_BYTES, HEADS, host_group, layout_of, random_blocks

(SENDER,) = host_group(1)
SOURCE, PLACE = SENDER.own, SENDER.place
SOURCE[:] = random_blocks(6)
LEASE = Lease(id=b"lease", pool=PLACE)
RESERVED = [4, 1, 2]
either_transport = pytest.mark.parametrize("frames", [False, True])


def empty_pool():
    return HostMemory(layout_of(HEADS), 5, shared=False)


def send(frames, first_block=7, blocks=(5, 0)):
    handle = Handle(lease=LEASE.id, fingerprint="print", pool=PLACE.token, first_block=first_block, blocks=blocks)
    enclosed = [Frames(SENDER).enclose(handle)] if frames else []
    return [handle.SerializeToString(), *map(bytes, enclosed)]


def take(memory, frames, message, lease=LEASE, copied=0):
    """As a receiver that has blocks 7 to 9 of a sequence to fill."""
    with (Frames if frames else SharedMemory)(memory).open(PLACE) as copy:
        handle = read_handle(message[0], lease, "print", range(7 + copied, 10))
        copy(handle, message[1:], RESERVED[copied:][: len(handle.blocks)])


@either_transport
def test_blocks_land_in_the_reserved_places(frames):
    take(memory := empty_pool(), frames, send(frames))
    take(memory, frames, send(frames, 9, [3]), copied=2)
    assert (memory.own[RESERVED] == SOURCE[[5, 0, 3]]).all() and not memory.own[[0, 3]].any()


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
    ],
)
def test_a_wrong_handle_copies_nothing(frames, fields, cause):
    memory = empty_pool()
    head, *rest = send(frames)
    handle = Handle.FromString(head)
    handle.ClearField(*fields)
    handle.MergeFrom(Handle(**fields))
    with pytest.raises(TransferError, match=cause):
        take(memory, frames, [handle.SerializeToString(), *rest])
    assert not memory.own.any()


def test_a_lease_that_overstates_its_pool_is_caught():
    lease = Lease(id=b"lease", pool=PLACE)
    lease.pool.blocks = 100
    with pytest.raises(TransferError, match="outside its pool"):
        take(empty_pool(), False, send(False, blocks=[6]), lease)


def test_a_pool_that_has_shrunk_is_caught():
    (sender,) = host_group(1)
    with SharedMemory(empty_pool()).open(sender.place) as copy:
        os.ftruncate(sender.place.descriptor, BLOCK_BYTES)
        with pytest.raises(TransferError, match="shrunk"):
            copy(Handle(blocks=[5, 0]), [], RESERVED[:2])


@either_transport
def test_missing_short_and_extra_frames_copy_nothing(frames):
    head, frame = send(True)
    for wrong in ([] if frames else [frame], [frame[:-1]], [frame, frame]):
        memory = empty_pool()
        with pytest.raises(TransferError, match="wrong frames"):
            take(memory, frames, [head, *wrong])
        assert not memory.own.any()


@either_transport
@settings(max_examples=400)
@given(at=st.integers(0, 70), cut=st.integers(0, 70), noise=st.binary(max_size=12))
def test_a_mangled_handle_is_refused_or_copies_whole_blocks(frames, at, cut, noise):
    memory = empty_pool()
    message = send(frames)
    message[0] = message[0][:at] + noise + message[0][at + cut :]
    try:
        take(memory, frames, message)
    except TransferError:
        assert not memory.own.any()
    else:
        assert not memory.own[[0, 3]].any()
        assert memory.own[4].tolist() in (SOURCE[5:] if frames else SOURCE).tolist()
