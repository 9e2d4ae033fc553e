"""The GPU's attention is dealt out whole and within its buffers, at lengths that the interpreter cannot reach."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cleave.ops.base import Batch
from cleave.ops.gpu.attention_plan import PARTIAL_QUERIES, QUERIES, RANGE, Planner
from tests.ops.maths import ints

# The tokens in the cache, and the new ones.
SEQUENCES = st.lists(
    st.tuples(st.integers(0, 600) | st.integers(0, 260_000), st.sampled_from([1, 1, 8, 70])), min_size=1
)


@settings(max_examples=60)
@given(SEQUENCES, st.sampled_from([1, 4, 7, 96]), st.sampled_from([1, 132, 4000]))
def test_every_query_meets_all_its_keys_once_and_in_order(sequences, group, wanted):
    positions = np.concatenate([np.arange(old, old + new, dtype=np.int32) for old, new in sequences])
    starts, planner = ints(np.cumsum([0, *(new for _, new in sequences)])), Planner(group, wanted, causal=True)
    items, merges = planner.plan(Batch(positions, positions, starts, np.zeros((len(sequences), 3), np.int32), ints([])))
    assert items[0, 0] == len(items) - 1 <= planner.most_items(len(positions))
    assert merges[0, 0] == len(merges) - 1 <= len(positions)

    spans, partials = {}, {}  # by row and head: the spans of keys in the order that they are folded
    for first_row, _, first_query, count, _, first_key, stop, partial in items[1:].tolist():
        for query in range(first_query, min(first_query + QUERIES, count)):
            who = first_row + query // group, query % group
            if partial < 0:
                spans.setdefault(who, []).append((first_key, stop))
            else:
                assert partial + query not in partials and partial + query < PARTIAL_QUERIES
                assert stop - first_key <= RANGE
                partials[partial + query] = who, (first_key, stop)
    for row, first, stride, ranges in merges[1:].tolist():
        for head in range(group):
            whose, theirs = zip(*(partials.pop(first + index * stride + head) for index in range(ranges)), strict=True)
            assert set(whose) == {(row, head)} and (row, head) not in spans
            spans[row, head] = theirs

    assert not partials and len(spans) == len(positions) * group
    for (row, _), some in spans.items():
        firsts, stops = zip(*some, strict=True)
        assert firsts == (0, *stops[:-1]) and stops[-1] > positions[row]
