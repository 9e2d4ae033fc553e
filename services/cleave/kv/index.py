"""Which of a worker's cached blocks the cluster's index lists, and which blocks a lookup asks it about.

A block's hash covers all before it, so a few blocks can stand for a whole sequence. Listed are its landmarks, at fixed
depths, and the last blocks of its prompt and its reply, where a next turn carries on. No socket is touched here.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice
from threading import Lock
from typing import NamedTuple

from cleave.kv.pool import CacheListener

STRIDE = 32  # blocks between two landmarks. Below it they lie at the powers of two.
MAX_ENTRIES = 16384  # of one worker; past it the oldest go
_UPDATE_ENTRIES = 1024  # so that no update holds Redis for long
_TAIL_BLOCKS = 128
_PROBED_LANDMARKS = 256
_KEY_BYTES = 6  # of a hash: a collision costs one call to a worker, which compares whole hashes


class IndexUpdate(NamedTuple):
    turn: int  # 1: the index has nothing of this worker's yet
    added: str  # keys, with nothing between them
    removed: str


class IndexWriter(CacheListener):
    """`take` and `restart` are for another thread than the engine's. `due` is called when there is news to take."""

    def __init__(self, due: Callable[[], None] = lambda: None) -> None:
        self._due = due
        self._lock = Lock()
        self._listed: OrderedDict[bytes, None] = OrderedDict()  # oldest first
        self._changes: OrderedDict[bytes, bool] = OrderedDict()  # whether it is listed now
        self._turn = 0

    @property
    def behind(self) -> bool:
        return bool(self._changes)

    def cached(self, block_hash: bytes, place: int) -> None:
        if (place + 1) % STRIDE == 0 or (place < STRIDE and place & (place + 1) == 0):
            self._list(block_hash)

    def prompt_ended(self, block_hash: bytes) -> None:
        self._list(block_hash)

    def used(self, hashes: Sequence[bytes]) -> None:
        self._list(hashes[-1])

    def evicted(self, block_hash: bytes) -> None:
        if block_hash in self._listed:
            with self._lock:
                del self._listed[block_hash]
                self._changes[block_hash] = False

    def take(self) -> IndexUpdate:
        """The next update. If the index has missed it or any before it, `restart`."""
        with self._lock:
            some = [(name, self._changes.pop(name)) for name in list(islice(self._changes, _UPDATE_ENTRIES))]
        self._turn += 1
        added, removed = ("".join(_key(name) for name, listed in some if listed is kind) for kind in (True, False))
        return IndexUpdate(self._turn, added, removed)

    def restart(self) -> None:
        """The next updates list everything."""
        with self._lock:
            self._changes, self._turn = OrderedDict.fromkeys(self._listed, True), 0

    def _list(self, block_hash: bytes) -> None:
        with self._lock:
            self._listed[block_hash], self._changes[block_hash] = None, True
            self._listed.move_to_end(block_hash)
            if len(self._listed) > MAX_ENTRIES:
                self._changes[self._listed.popitem(last=False)[0]] = False
        self._due()


def probes(hashes: Sequence[bytes], blocks: range | None = None) -> str:
    """What to look up for the `blocks` of a sequence, deepest first: each is a depth in 6 digits, and then a key.

    They are its landmarks, and its tail, in which an earlier turn may have ended. So their number is bounded.
    """
    first, count = (0, len(hashes)) if blocks is None else (blocks.start, blocks.stop)
    tail = range(count, max(count - _TAIL_BLOCKS, first), -1)
    stride = STRIDE * max(1, -(-(tail.stop - first) // (STRIDE * _PROBED_LANDMARKS)))
    powers = [1 << bit for bit in reversed(range(STRIDE.bit_length() - 1)) if first < 1 << bit <= tail.stop]
    depths = [*tail, *range(tail.stop - tail.stop % stride, first, -stride), *powers]
    return "".join([f"{depth:06d}{_key(hashes[depth - 1])}" for depth in depths])


def _key(block_hash: bytes) -> str:
    return block_hash[:_KEY_BYTES].hex()
