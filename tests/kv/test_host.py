"""Heads regroup between pools of any number of shards, and only the pool that a lease names can be opened by it."""

import os

import pytest

from cleave.errors import StartupError
from cleave.kv.host import HostMemory
from cleave.kv.memory import OutOfReach
from cleave.kv.transports.shared_memory import SharedMemory
from cleave.v1.prefill_pb2 import SharedPool
from tests.kv.pools import HEADS, SPLITS, heads_in, host_group, layout_of, pull, random_blocks


def changed(place, **fields):
    copy = SharedPool()
    copy.CopyFrom(place)
    for name, value in fields.items():
        setattr(copy, name, value)
    return copy


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("decode", SPLITS)
@pytest.mark.parametrize("prefill", SPLITS)
def test_every_rank_gets_its_own_heads(prefill, decode, frames):
    senders, receivers, whole = host_group(prefill), host_group(decode), random_blocks(6)
    for rank, heads in zip(senders, SPLITS[prefill], strict=True):
        rank.own[:] = heads_in(whole, *heads)
    if frames:
        assert (senders[0].read([5, 0, 3]) == whole[[5, 0, 3]]).all()
        receivers[0].write([4, 1, 2], [bytes(block) for block in whole[[5, 0, 3]]])
    else:
        pull(SharedMemory(receivers[0]), senders[0].place, [5, 0, 3], [4, 1, 2])
    for rank, heads in zip(receivers, SPLITS[decode], strict=True):
        assert (rank.own[[4, 1, 2]] == heads_in(whole[[5, 0, 3]], *heads)).all() and not rank.own[[0, 3, 5]].any()


def test_a_block_is_copied_in_every_rank():
    ranks, whole = host_group(8), random_blocks(1)
    ranks[0].write([2], whole)
    ranks[0].copy_block(2, 5)
    for rank, heads in zip(ranks, SPLITS[8], strict=True):
        assert (rank.own[5] == heads_in(whole, *heads)).all()


def test_workers_that_know_nothing_of_shards_still_meet_these():
    (sender,), (receiver, _) = host_group(1), host_group(2)
    sender.write([1], whole := random_blocks(1))
    pull(SharedMemory(receiver), changed(sender.place, heads=0), [1], [0])
    assert (receiver.read([0]) == whole).all()
    # They take a pid to mean whole blocks, and ask for frames without one.
    assert sender.place.pid and not receiver.place.pid


def test_a_shared_pool_can_be_read_and_not_written():
    (sender,), (receiver,) = host_group(1), host_group(1)
    with SharedMemory(receiver)._open_shard(sender.place) as descriptor:
        assert os.fstat(descriptor).st_mode & 0o777 == 0o600
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.pwrite(descriptor, b"x", 0)


def test_nothing_else_is_opened_or_left_open(tmp_path):
    (receiver,), place, other = host_group(1), host_group(1)[0].place, host_group(1)[0].place
    first, second = host_group(2)[0].place.shards
    with (tmp_path / f"memfd:cleave-kv-{place.token.hex()}").open("w") as lookalike:
        before = set(os.listdir("/proc/self/fd"))
        for wrong, cause in [
            (HostMemory(layout_of(HEADS), 6, shared=False).place, "not in shared memory"),
            (changed(place, descriptor=other.descriptor), "another host"),
            (changed(place, descriptor=lookalike.fileno()), "another host"),
            (changed(place, descriptor=2**31), "another host"),
            (changed(place, pid=2**31), "another host"),
            (changed(place, blocks=100), "size"),
            (SharedPool(shards=[first]), "do not add up"),
            (SharedPool(shards=[first, place]), "do not add up"),
            (SharedPool(shards=[first, changed(second, pid=2**31)]), "another host"),
        ]:
            with pytest.raises(OutOfReach, match=cause), SharedMemory(receiver).open(wrong):
                pass
        assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_a_rank_that_cannot_be_reached_ends_start_up():
    with pytest.raises(StartupError, match="another rank's KV pool"):
        HostMemory(layout_of(2), 6, shared=True).join(HostMemory(layout_of(2), 6, first_head=2, shared=False).place)
