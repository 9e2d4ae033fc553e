"""A worker's threads, and how workers share cores."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from cleave.ops.cpu.cores import cpu_quota, seat_on_board, usable_cores
from cleave.ops.cpu.instructions import BUSY_UNTIL
from tests.ops.maths import Model, batch_of, normal

CORES, NAME = usable_cores()
linux = pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's counts for each thread")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline


def now():
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


class Worker:
    def __init__(self, cpu_ops, **flags):
        before = set(threading.enumerate())
        self.ops = cpu_ops(**flags)
        self.helpers = set(threading.enumerate()) - before
        self.x = self.ops.tensors.from_numpy(normal(0, 8, 64))
        self.weight = self.ops.load_matrix("w", lambda: np.ones((32 * 16 * (len(self.helpers) + 1), 64), np.float32))

    def work(self):
        return self.ops.tensors.to_numpy(self.ops.linear(self.x, self.weight))

    def sleeps(self):
        """How often each helper has gone to sleep, once all have stopped running."""
        threads = [psutil.Process(helper.native_id) for helper in self.helpers]
        for _ in range(2):  # a new thread may still be waiting for the GIL
            until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))
        return np.array([thread.num_ctx_switches().voluntary for thread in threads])

    def threads_used(self):
        before = self.sleeps()
        self.work()
        return 1 + (self.sleeps() > before).sum()


@linux
@pytest.mark.parametrize(("decodes", "share"), [(True, 1), (False, 0)])
def test_a_busy_sibling_gets_half_the_cores_until_its_lease_ends(cpu_ops, cache_dir, decodes, share):
    half = CORES // 2 + 1
    worker = Worker(cpu_ops, threads=2 * half + 1, decodes=decodes)
    until(lambda: worker.threads_used() == 2 * half + 1)
    with seat_on_board(cache_dir, NAME, decodes=not decodes) as (board, seat):

        def beside_a_busy_sibling():
            board[seat, BUSY_UNTIL] = now() + 150_000_000
            return worker.threads_used()

        until(lambda: beside_a_busy_sibling() == half + share)
        # The sibling keeps its seat but renews nothing, as when it is frozen.
        until(lambda: worker.threads_used() == 2 * half + 1)
        board[seat, BUSY_UNTIL] = now() + 10**15  # left from before a reboot
        until(lambda: worker.threads_used() == 2 * half + 1)


def test_a_working_worker_says_so_on_the_board(cpu_ops, cache_dir):
    worker = Worker(cpu_ops)
    with seat_on_board(cache_dir, NAME, decodes=False) as (board, seat):
        assert (seat, board[0, BUSY_UNTIL]) == (1, 0)
        start = now()
        worker.work()
        assert start < board[0, BUSY_UNTIL] < now() + 100_000_000


def test_threads_and_seat_go_with_the_ops(cpu_ops, cache_dir):
    helpers = Worker(cpu_ops, threads=4).helpers
    gc.collect()
    for helper in helpers:
        helper.join(60)
    assert [helper.is_alive() for helper in helpers] == [False] * 3
    with seat_on_board(cache_dir, NAME, decodes=False) as (_, seat):
        assert seat == 0


def test_python_runs_while_a_kernel_does(cpu_ops, cache_dir):
    ops = cpu_ops(threads=1)
    x, weight = ops.tensors.from_numpy(np.ones((1000, 512))), ops.load_matrix("w", lambda: np.ones((512, 512)))
    with seat_on_board(cache_dir, NAME, decodes=False) as (board, _), ThreadPoolExecutor(1) as pool:

        def seen_inside_a_kernel():
            running, seen = pool.submit(ops.linear, x, weight), False
            while not running.done():
                seen |= board[0, BUSY_UNTIL] - now() > 50_000_000  # the lease is this long only during a program
            return seen

        until(seen_inside_a_kernel)


def test_callers_on_several_threads_and_too_many_helpers_get_equal_results(cpu_ops):
    ops, batch = cpu_ops(threads=4 * CORES), batch_of((range(20), [0, 1], 0, 20))
    expected = Model(cpu_ops(threads=1)).logits(batch)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda model: [model.logits(batch) for _ in range(30)], [Model(ops) for _ in range(3)]):
            assert_array_equal(results, [expected] * 30)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "75000 50000"}, (1.5, "/a")),
        ("0::/", {"cpu.max": "200000 100000"}, (2, "/")),
        (
            "5:memory:/x\n4:cpu:/docker/x",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            (3, "/"),
        ),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, expected):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == expected
