"""Both roles fetch through their block sources, and do without one that misses or fails."""

import pytest

from cleave.kv.sources.base import BlockSource, Fetched
from tests.engine.jobs import generate, load, make_job, make_start, tokens
from tests.workers import Hosted, link_to

START = make_start(make_job(tokens(100)))


class Shelf(BlockSource):
    """Another engine's cache, of which it gives up to `most` blocks. It spoils the rest of those that it was given."""

    name = "shelf"

    def __init__(self, theirs, worker, most, error=None):
        super().__init__()
        self._theirs, self._memory, self._most, self._error = theirs, worker.engine.memory, most, error

    async def fetch(self, missing, pinned):
        found = self._theirs.borrow(missing.hashes[pinned.first_block :]).blocks[: min(self._most, len(pinned.blocks))]
        self._memory.own[pinned.blocks] = 0x3F
        if self._error:
            raise self._error
        self._memory.write(pinned.blocks[: len(found)], self._theirs.memory.read(found))
        return Fetched(len(found))


@pytest.fixture(scope="module")
def stocked(model):
    generate(other := load(model), START)
    return other.engine.kv


@pytest.mark.parametrize("role", ["prefill", "decode", "decode alone"])
async def test_each_source_is_asked_for_what_the_others_left(model, undisturbed, stocked, role):
    async with Hosted("prefill", model) as prefill, Hosted("decode", model) as decode, link_to(decode.member) as link:
        worker = prefill if role == "prefill" else decode
        shelves = [(0,), (1,), (9, OSError("torn")), (3,)]
        worker.exchange.sources[:0] = [Shelf(stocked, worker, *shelf) for shelf in shelves]
        (result,) = await link.generate(make_start(START.job, prefill=None if role == "decode alone" else prefill.peer))
        assert [result] == undisturbed(START)
        assert result.cached_tokens == 64
        assert prefill.load.blocks_sent == {"prefill": 7, "decode": 3, "decode alone": 0}[role]
        await decode.idle()
        await prefill.idle()
