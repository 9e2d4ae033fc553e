"""The tiers give back the bytes that they took or nothing, within their bounds, whatever happens to the disk."""

import asyncio
import contextlib
import fcntl
import multiprocessing
import os
import shutil
import stat
import subprocess
import threading

import numpy as np
import pytest

from cleave.errors import StartupError
from cleave.kv.manager import BlockOwner, KVCacheManager, PinnedBlocks
from cleave.kv.sources.base import MissingKV
from cleave.kv.tiers import base, quota
from cleave.kv.tiers.folder import file_name
from cleave.kv.tiers.opening import open_tiers
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job
from tests.kv.pools import BLOCK_BYTES, host_group, random_blocks
from tests.workers import eventually

MIB = 1 << 20
ROOM = MIB // 8192  # blocks in the smallest disk tier
ONLY_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


class Keeper(contextlib.ExitStack):
    """A pool with one tier. Its sequences' KV is random, and follows from their tokens."""

    def __init__(self, folder=None, *, fingerprint="print", ranks=1, blocks=3 * ROOM, **flags):
        super().__init__()
        self.ranks = host_group(ranks, blocks)
        self.kv = KVCacheManager(self.ranks[0], prefix_caching=True)
        flags = ({"kv_disk_dir": folder, "kv_disk_bytes": MIB} if folder else {"device": "gpu"}) | flags
        (self.tier,) = open_tiers(Settings(**flags), self.kv, fingerprint, self)
        (self.writer,) = self.kv._pool.listeners

    def compute(self, chat, blocks, *, salt="", wait=True):
        owner = sequence(chat, blocks, salt)
        prefix = self.kv.find_prefix(owner, 16 * blocks, None)
        self.kv.reserve(owner, prefix, 16 * blocks)
        self.kv.memory.write(owner.blocks[len(prefix.blocks) :], content(chat, blocks)[len(prefix.blocks) :])
        self.kv.commit(owner, 16 * blocks)
        self.kv.free(owner)
        assert not wait or self.writer.idle.wait(60)

    def missing(self, chat, blocks, *, salt="", first=0):
        owner = sequence(chat, blocks, salt)
        return MissingKV(owner.job, owner.token_ids, self.kv.hashes(owner), 16 * first, range(first, blocks))

    async def fetch(self, chat, blocks, *, first=0, **fields):
        """How many blocks the tier gives. They are the right ones."""
        missing = self.missing(chat, blocks, first=first, **fields)
        target = list(range(self.kv.total))[::-1][: self.tier.offer(missing)]
        kept = self.kv.memory.read(target)
        self.kv.memory.write(target, np.zeros_like(kept))
        count = (await self.tier.fetch(missing, PinnedBlocks(None, target, first, None))).blocks
        assert (self.kv.memory.read(target[:count]) == content(chat, blocks)[first : first + count]).all()
        self.kv.memory.write(target, kept)
        return count


def sequence(chat, blocks, salt):
    tokens = list(range(chat, chat + 16 * blocks))
    return BlockOwner(Job(token_ids=tokens, cache_salt=salt), tokens)


def content(chat, blocks):
    return np.concatenate([random_blocks(1, [chat, place]) for place in range(blocks)])


def block_files(folder):
    """The last to be evicted first: those of one sequence are in its order."""
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.lstat().st_mtime_ns)


def taken(folder):
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*") if path.is_file())


@pytest.fixture(params=["host", "disk"])
def keeper(request, tmp_path):
    with Keeper(tmp_path) if request.param == "disk" else Keeper(kv_host_bytes=ROOM * BLOCK_BYTES) as made:
        yield made


async def test_a_tier_gives_the_leading_blocks_that_it_has_to_the_same_tenant_alone(keeper):
    keeper.compute(1, 30, salt="key-a:")
    assert await keeper.fetch(1, 40, salt="key-a:") == 30
    assert await keeper.fetch(1, 20, salt="key-a:", first=5) == 15
    assert await keeper.fetch(1, 30, salt="key-b:") == await keeper.fetch(2, 30, salt="key-a:") == 0


async def test_a_full_tier_evicts_the_oldest_sequence_from_its_end(keeper):
    for chat in (1, 2, 3):
        keeper.compute(chat, 50)
    assert 0 < await keeper.fetch(1, 50) <= ROOM - 100
    assert await keeper.fetch(2, 50) == await keeper.fetch(3, 50) == 50


async def test_a_chat_that_goes_on_in_the_pool_keeps_its_start_in_the_tier(keeper):
    for turn in range(10):
        keeper.compute(1, 20 + turn)
        keeper.compute(2 + turn, 30)
    assert await keeper.fetch(1, 29) == 29 and await keeper.fetch(2, 30) == 0


async def test_a_sequence_that_is_longer_than_the_tier_keeps_its_start(keeper):
    keeper.compute(1, 2 * ROOM)
    assert 0.8 * ROOM < await keeper.fetch(1, 2 * ROOM) <= ROOM


async def test_a_block_that_is_evicted_while_it_is_copied_is_not_kept(keeper, monkeypatch):
    memory, reading, evicted = keeper.kv.memory, threading.Event(), threading.Event()
    read_into = memory.read_into
    monkeypatch.setattr(memory, "read_into", lambda *given: (reading.set(), evicted.wait(60), read_into(*given)))
    keeper.compute(1, 5, wait=False)
    assert reading.wait(60) and keeper.kv.load().blocks_held == 0
    keeper.compute(2, keeper.kv.total, wait=False)
    evicted.set()
    assert keeper.writer.idle.wait(60)
    assert await keeper.fetch(1, 5) == 0 and await keeper.fetch(2, 5) == 5


@pytest.mark.parametrize("ending", ["cancelled", "timed out"])
async def test_a_read_that_hangs_is_given_up_and_never_reaches_the_pool(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(base, "_STALL_SECONDS", 0.05 if ending == "timed out" else 60)
    with Keeper(tmp_path) as first, Keeper(tmp_path) as second:
        first.compute(1, 5)
        tier, read, reading, back = second.tier, second.tier.read, threading.Event(), threading.Event()

        def hanging(hashes):
            reading.set()
            back.wait(60)
            yield from read(hashes)

        monkeypatch.setattr(tier, "read", hanging)
        missing = second.missing(1, 5)
        fetch = asyncio.create_task(tier.fetch(missing, PinnedBlocks(None, [0, 1, 2, 3, 4], 0, None)))
        await eventually(reading.is_set)
        if ending == "cancelled":
            fetch.cancel()
        with pytest.raises(asyncio.CancelledError if ending == "cancelled" else TimeoutError):
            await fetch
        assert tier.offer(missing) == (5 if ending == "cancelled" else 0)
        back.set()
        tier._readers.shutdown()
        assert not second.kv.memory.own.any() and tier.offer(missing) == 5


@pytest.mark.parametrize(("writer", "reader"), [(1, 2), (4, 1), (8, 2)])
async def test_the_disk_serves_any_parallel_size_of_the_same_fingerprint_alone(tmp_path, writer, reader):
    with Keeper(tmp_path, ranks=writer) as first:
        first.compute(1, 30, wait=False)  # closing writes what is left
    with Keeper(tmp_path, ranks=reader) as second, Keeper(tmp_path, fingerprint="other") as stranger:
        assert await stranger.fetch(1, 30) == 0 and await second.fetch(1, 30) == 30


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "empty": lambda path, other: os.truncate(path, 0),
    "torn": lambda path, other: os.truncate(path, 4096),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "longer": lambda path, other: path.write_bytes(path.read_bytes() + b"\n"),
    "a bit of the KV": lambda path, other: flip(path, 1000),
    "a bit of the checksum": lambda path, other: flip(path, -1),
    "another block's": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damaged_files_are_a_miss_and_are_written_again(tmp_path, damage):
    with Keeper(tmp_path) as keeper:
        keeper.compute(1, 20)
        files = block_files(tmp_path)
        for path in files[15:18]:
            DAMAGE[damage](path, files[0])
        assert await keeper.fetch(1, 20) == 15
        keeper.compute(1, 20)
        assert await keeper.fetch(1, 20) == 20


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.parent.parent / "moved")])
async def test_what_is_no_plain_file_is_a_miss_and_is_left_alone(tmp_path, make):
    with Keeper(tmp_path) as keeper:
        keeper.compute(1, 5)
        (path := block_files(tmp_path)[3]).rename(tmp_path / "moved")
        make(path)
        assert await keeper.fetch(1, 5) == 3
        for chat in (1, 2, 3):
            keeper.compute(chat, ROOM)
        assert os.path.lexists(path) and (tmp_path / "moved").exists()


async def test_files_are_private_and_those_of_others_are_never_touched(tmp_path):
    tmp_path.chmod(0o755)
    (own := tmp_path / "cleave-kv").mkdir()
    own.chmod(0o2775)
    names = ["notes.txt", "model.kv", "0" * 40 + ".kv", file_name(b"a" * 16) + ".bak", "más.kv", "ab/cd.kv"]
    theirs = [*(folder / name for folder in (tmp_path, own) for name in names), tmp_path / file_name(b"a" * 16)]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(MIB // 4))
        os.utime(path, (1, 1))
    with Keeper(tmp_path) as keeper:
        for chat in range(4):
            keeper.compute(chat, 100)
        assert await keeper.fetch(3, 100) == 100
    assert {(path.stat().st_size, path.stat().st_mtime) for path in theirs} == {(MIB // 4, 1)}
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir() if path.is_file() and path not in theirs} == {
        0o600
    }
    assert (stat.S_IMODE(tmp_path.stat().st_mode), stat.S_IMODE(own.stat().st_mode)) == (0o755, 0o700)


def fill(folder, number):
    with Keeper(folder, fingerprint=f"model {number % 2}") as keeper:
        for chat in range(12):
            keeper.compute(100 * number + chat, 40)


def test_processes_and_models_that_share_a_folder_share_its_bound(tmp_path):
    with Keeper(tmp_path) as keeper:
        keeper.compute(1, 1)
    workers = [multiprocessing.get_context("spawn").Process(target=fill, args=(tmp_path, n)) for n in range(3)]
    for worker in workers:
        worker.start()
    sizes = []
    while any(worker.is_alive() for worker in workers):
        with (tmp_path / "cleave-kv/cleave-kv.usage").open() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)  # a listing takes time, and would count both old and new files
            sizes.append(taken(tmp_path))
        max(workers, key=lambda worker: worker.is_alive()).join(0.01)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert taken(tmp_path) > 0.8 * MIB and max(sizes) <= MIB


@pytest.mark.parametrize("count", [None, b"", bytes(16), b"\xff" * 16])
def test_the_bound_holds_when_the_count_is_lost(tmp_path, count):
    with Keeper(tmp_path) as keeper:
        keeper.compute(1, 100)
        usage = tmp_path / "cleave-kv/cleave-kv.usage"
        usage.unlink() if count is None else usage.write_bytes(count)
        keeper.compute(2, 100)
    assert 0.8 * MIB < taken(tmp_path) <= MIB


async def test_a_lower_bound_after_a_restart_and_a_removed_folder_are_followed(tmp_path):
    with Keeper(folder := tmp_path / "a/b", kv_disk_bytes=8 * MIB) as keeper:
        keeper.compute(1, 2 * ROOM)
    with Keeper(folder) as keeper:
        keeper.compute(2, 1)
        assert taken(folder) <= MIB and await keeper.fetch(1, 50) == 50
        shutil.rmtree(folder)
        assert await keeper.fetch(2, 1) == 0
        keeper.compute(3, 9)
        assert await keeper.fetch(3, 9) == 9


async def test_a_frozen_writer_keeps_nobody_from_reading(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(quota, "_TURN_SECONDS", 0.05)
    with Keeper(tmp_path) as keeper:
        keeper.compute(1, 5)
        with (tmp_path / "cleave-kv/cleave-kv.usage").open() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            keeper.compute(2, 5)
            assert (await keeper.fetch(1, 5), await keeper.fetch(2, 5)) == (5, 0)
        keeper.compute(2, 5)
        assert await keeper.fetch(2, 5) == 5 and "has had the folder's lock" in caplog.text


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("cannot mount")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@ONLY_ROOT
@pytest.mark.parametrize("foreseen", [True, False])
async def test_a_full_disk_is_only_a_miss(small_disk, caplog, monkeypatch, foreseen):
    if not foreseen:
        monkeypatch.setattr(quota, "_free_bytes", lambda folder: MIB)
    with Keeper(small_disk) as keeper:
        keeper.compute(1, 1)
        (ballast := small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 4096))
        keeper.compute(2, 20)
        keeper.compute(3, 20)
        assert await keeper.fetch(2, 20) == 0 and caplog.text.count("KV is not being saved to the disk tier") == 1
        assert {path.stat().st_size for path in block_files(small_disk)} <= {BLOCK_BYTES + 16}
        ballast.unlink()
        keeper.compute(2, 20)
        assert await keeper.fetch(2, 20) == 20


@ONLY_ROOT
async def test_a_disk_that_is_smaller_than_the_bound_keeps_the_newest_and_some_room(small_disk):
    with Keeper(small_disk) as keeper:
        for chat in range(6):
            keeper.compute(chat, 20)
        assert (await keeper.fetch(0, 20), await keeper.fetch(5, 20)) == (0, 20)
    assert shutil.disk_usage(small_disk).free >= 512 * 1024 // 20


@ONLY_ROOT
def test_another_users_folder_is_refused(tmp_path):
    (tmp_path / "cleave-kv").mkdir()
    os.chown(tmp_path / "cleave-kv", 12345, -1)
    with pytest.raises(StartupError, match="belongs to user 12345"):
        Keeper(tmp_path)


def test_settings_that_cannot_work_are_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--kv-disk-dir cannot keep KV in .*file/cleave-kv: Not a directory"):
        Keeper(tmp_path / "file")
    (tmp_path / "cleave-kv").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="--kv-disk-dir cannot keep KV"):
        Keeper(tmp_path)
    with pytest.raises(StartupError, match="prefix cache, which is turned off"):
        Keeper(tmp_path, enable_prefix_caching=False)
    with pytest.raises(StartupError, match="--kv-host-bytes must be at least"):
        Keeper(kv_host_bytes=16)


def test_there_is_no_tier_unasked_and_no_host_tier_below_a_pool_on_the_host():
    kv = KVCacheManager(host_group(1)[0], prefix_caching=True)
    for settings in (Settings(device="gpu"), Settings(kv_disk_dir=""), Settings(device="cpu", kv_host_bytes=MIB)):
        assert not open_tiers(settings, kv, "print", contextlib.ExitStack())
