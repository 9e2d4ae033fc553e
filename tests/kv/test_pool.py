"""Blocks are owned, cached and evicted."""

from cleave.kv.pool import BlockPool, BorrowedBlocks


def cache(pool, *hashes):
    blocks = [pool.publish(block, name, 0) for block, name in zip(pool.allocate(len(hashes)), hashes, strict=True)]
    pool.release(blocks)
    return blocks


def test_a_block_is_held_until_its_last_owner_lets_go():
    pool = BlockPool(4)
    blocks = pool.allocate(3)
    pool.hold(blocks[:1])
    pool.release(blocks)
    assert (pool.held, pool.available, pool.cached) == (1, 3, 0)
    assert blocks[0] not in pool.allocate(3)


def test_a_match_stops_at_the_first_unknown_hash():
    pool = BlockPool(4)
    blocks = cache(pool, b"a", b"b", b"c")
    assert pool.match([b"a", b"x", b"c"]) == blocks[:1]
    assert (pool.held, pool.cached) == (0, 3)


def test_free_blocks_go_first_and_then_the_end_of_the_oldest_prefix():
    pool = BlockPool(5)
    old, new = cache(pool, b"a", b"b"), cache(pool, b"x", b"y")
    pool.allocate(1)
    assert pool.cached == 4
    assert pool.allocate(1) == old[1:]
    assert (pool.match([b"a", b"b"]), pool.match([b"x", b"y"])) == (old[:1], new)


def test_a_cached_block_that_is_held_again_is_not_evicted():
    pool = BlockPool(2)
    used, unused = cache(pool, b"a"), cache(pool, b"b")
    pool.hold(used)
    assert (pool.allocate(1), pool.available, pool.match([b"a"])) == (unused, 0, used)


def test_twins_become_one_block():
    pool = BlockPool(2)
    first, second = pool.allocate(2)
    assert pool.publish(first, b"a", 0) == pool.publish(second, b"a", 0) == first
    pool.release([first])
    assert pool.held == 1
    pool.release([first])
    assert (pool.held, pool.cached) == (0, 1)


def test_a_borrowed_block_counts_only_if_it_has_never_left_the_cache():
    pool = BlockPool(3)
    blocks = cache(pool, b"a", b"b", b"c")
    borrowed = BorrowedBlocks(pool, [b"a", b"b", b"c", b"d"])
    assert (borrowed.blocks, borrowed.intact(), pool.held) == (blocks, 3, 0)
    cache(pool, b"x")
    pool.hold(blocks[:2])
    assert cache(pool, b"c") == blocks[2:] and borrowed.intact() == 2


def test_blocks_that_another_worker_keeps_go_first_unless_they_are_used_again():
    pool = BlockPool(6)
    old, given, again = cache(pool, b"a", b"b"), cache(pool, b"m", b"n"), cache(pool, b"x", b"y")
    assert BorrowedBlocks(pool, [b"x", b"y"]).give() == BorrowedBlocks(pool, [b"m", b"n"]).give() == 2
    pool.hold(again)
    pool.release(again)
    assert pool.cached == 6 and pool.allocate(4) == given[::-1] + old[::-1]
