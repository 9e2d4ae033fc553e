"""Which idle block a pool gives up first."""

import time

import pytest

from cleave.kv.eviction import IdleBlocks


@pytest.mark.parametrize(
    ("blocks", "order"),
    [
        ([("ordinary", 100), ("ordinary", 50), ("duplicate", 1)], [2, 0, 1]),
        ([("reused", 100), ("ordinary", 60), ("ordinary", 40)], [1, 0, 2]),
        ([("ordinary", 4000), ("reused", 3000), ("duplicate", 1)], [0, 2, 1]),
    ],
)
def test_duplicates_go_before_all_but_stale_blocks_and_reused_ones_last_longer(blocks, order, monkeypatch):
    idle = IdleBlocks()
    for block, (standing, age) in enumerate(blocks):
        monkeypatch.setattr(time, "monotonic", lambda age=age: 10_000 - age)
        idle.add([block], standing)
    monkeypatch.setattr(time, "monotonic", lambda: 10_000)
    assert [idle.pop() for _ in blocks] == order and not idle
