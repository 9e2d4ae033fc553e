"""Keeps KV on disk, for any worker of the same fingerprint, now or after a restart.

A file is one block and then a checksum, which also covers the file's name. So a file that is torn or stands under
another's name is a miss, and none has to be synced.
"""

import errno
import logging
import os
import stat
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np
import xxhash

from cleave.kv.memory import Blocks, KVMemory
from cleave.kv.tiers.base import BlockCopy, Tier
from cleave.kv.tiers.folder import BlockFolder, file_name, open_private
from cleave.kv.tiers.quota import DiskQuota, footprint

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 16
_UNFINISHED = file_name(bytes(16))  # one is enough, as writers take turns


class DiskTier(Tier):
    name = "disk"

    def __init__(self, memory: KVMemory, fingerprint: str, parent: Path, limit: int) -> None:
        self._file_bytes = memory.block_bytes + _CHECKSUM_BYTES
        super().__init__(memory, limit // footprint(self._file_bytes))
        self._key = blake2b(fingerprint.encode(), digest_size=32).digest()
        self._folder = BlockFolder(parent)
        self._quota = DiskQuota(limit)

    def touch(self, uses: Mapping[bytes, int]) -> list[bytes]:
        with self._folder.opened() as folder:
            return [block_hash for block_hash, used in uses.items() if not _touch(folder, self._name(block_hash), used)]

    def write(self, copies: Sequence[BlockCopy]) -> None:
        with self._folder.opened() as folder, self._quota.turn(folder) as reserve:
            # Prefill and decode have the same blocks at about the same time.
            lacking = [copy for copy in copies if not _touch(folder, self._name(copy.hash), copy.used)]
            reserve(len(lacking) * footprint(self._file_bytes))
            for copy in lacking:
                _write(folder, self._name(copy.hash), copy)

    def read(self, hashes: Sequence[bytes]) -> Generator[Blocks, None, None]:
        names = map(self._name, hashes)
        with self._folder.opened() as folder:
            for name in names:
                try:
                    yield _read(folder, name, self._file_bytes)
                except FileNotFoundError:
                    return
                except OSError as error:
                    log.warning("The KV from %s on is done without: %s", self._folder.path / name, error.strerror)
                    # A power cut damages many. Each would otherwise take a request of its own to be found.
                    for doubtful in (name, *names):
                        _discard(folder, doubtful)

    def _name(self, block_hash: bytes) -> str:
        return file_name(blake2b(block_hash, digest_size=16, key=self._key).digest())


def _read(folder: int, name: str, size: int) -> Blocks:
    content = np.empty(size + 1, np.uint8)
    with open(open_private(folder, name, os.O_RDONLY), "rb") as file:
        whole = file.readinto(content.data) == size
    data, checksum = content[: size - _CHECKSUM_BYTES], content[size - _CHECKSUM_BYTES : size]
    if not whole or checksum.tobytes() != _checksum(name, data):
        raise OSError(errno.EBADMSG, "the file is damaged")
    return data


def _touch(folder: int, name: str, used: int) -> bool:
    try:
        os.utime(name, ns=(used, used), dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


def _write(folder: int, name: str, copy: BlockCopy) -> None:
    try:
        with open(open_private(folder, _UNFINISHED, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(copy.data.data)
            file.write(_checksum(name, copy.data))
        _touch(folder, _UNFINISHED, copy.used)
        os.rename(_UNFINISHED, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        _discard(folder, _UNFINISHED)
        raise


def _discard(folder: int, name: str) -> None:
    """So that the block is written again. What is no plain file was put there by someone else."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            os.unlink(name, dir_fd=folder)


def _checksum(name: str, data: Blocks) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(data.data)
    return checksum.digest()
