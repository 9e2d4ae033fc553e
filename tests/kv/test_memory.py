"""Only the pool that a lease names can be opened by it."""

import os

import pytest

from cleave.kv.memory import allocate_pool, open_pool
from cleave.v1.prefill_pb2 import SharedPool


def test_a_shared_pool_can_be_read_and_not_written():
    memory, place = allocate_pool(2, 8, shared=True)
    memory[1] = range(8)
    with open_pool(place) as descriptor:
        assert os.pread(descriptor, 8, 8) == bytes(range(8))
        assert os.fstat(descriptor).st_mode & 0o777 == 0o600
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.pwrite(descriptor, b"x", 0)


def test_nothing_else_is_opened_or_left_open(tmp_path):
    _, place = allocate_pool(2, 8, shared=True)
    _, other = allocate_pool(2, 8, shared=True)
    with (tmp_path / f"memfd:cleave-kv-{place.token.hex()}").open("w") as lookalike:
        before = os.listdir("/proc/self/fd")
        for wrong in (
            allocate_pool(2, 8, shared=False)[1],
            SharedPool(token=place.token, pid=place.pid, descriptor=other.descriptor),
            SharedPool(token=place.token, pid=place.pid, descriptor=lookalike.fileno()),
            SharedPool(token=place.token, pid=place.pid, descriptor=2**31),
            SharedPool(token=place.token, pid=2**31, descriptor=place.descriptor),
        ):
            with open_pool(wrong) as descriptor:
                assert descriptor is None
        assert len(os.listdir("/proc/self/fd")) == len(before)
