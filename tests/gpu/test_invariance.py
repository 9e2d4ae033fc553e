"""On the GPU kernels, a row's bits depend on its own sequence alone."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cleave.ops.base import Attention, KVLayout, Rotary
from tests.ops.maths import Model, batch_of, blocks_of, dirty_cache, ints, normal

LENGTH = 600  # more than one range of keys
TOKENS = np.random.default_rng(0).integers(0, Model.VOCABULARY, LENGTH)
BLOCKS = np.arange(-(-LENGTH // 16))


def in_chunks(model, *edges):
    logits = [model.logits(batch_of((TOKENS, BLOCKS, start, end))) for start, end in pairwise((0, *edges, LENGTH))]
    assert np.isfinite(logits[-1]).all()
    return np.vstack(logits)


@pytest.fixture(scope="module")
def at_once(gpu_ops):
    """The logits and the KV of the whole sequence in one step, which is too large for a graph."""

    @cache
    def run(quantization=None):
        model = Model(gpu_ops(quantization=quantization))
        return in_chunks(model), blocks_of(model.ops, model.cache)

    return run


@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_logits_and_kv_are_equal_at_any_chunking(gpu_ops, at_once, quantization):
    model, (logits, blocks) = Model(gpu_ops(quantization=quantization)), at_once(quantization)
    assert_array_equal(in_chunks(model, 1, 4, 33, 97, 255, 256, 257, 508, 515, 570, 599), logits)
    assert_array_equal(blocks_of(model.ops, model.cache), blocks)


def test_a_sequence_is_equal_alone_and_in_a_batch_with_nans(gpu_ops, at_once):
    model, (expected, _) = Model(gpu_ops(), block_size=32), at_once()
    nans = {"media_rows": ints([0]), "media": np.full((1, Model.WIDTH), np.nan)}
    for step, (start, end) in enumerate(pairwise([0, 200, 520, 521, 522, 530])):
        others = [(TOKENS[::-1], [40 + n], 0, 1 + (7 * n + step) % 30) for n in range(step + 1)]
        batch = batch_of(*others[:2], (TOKENS, BLOCKS, start, end), *others[2:], **nans if step % 2 else {})
        first = batch.starts[len(others[:2])]
        assert_array_equal(model.logits(batch)[first : first + end - start], expected[start:end])


def test_a_segment_is_equal_alone_and_among_others(gpu_ops):
    ops, qkv, attention = gpu_ops(), normal(0, 400, 3 * 2 * 32), Attention(2, 2, 32, 0.2)

    def attend(rows, starts):
        return ops.tensors.to_numpy(ops.full_attention(ops.tensors.from_numpy(rows), attention, ints(starts)))

    assert_array_equal(attend(qkv[7:300], [0, 293]), attend(qkv, [0, 7, 300, 400])[7:300])


def test_block_tables_may_outgrow_the_graphs(gpu_ops, at_once):
    model = Model(gpu_ops(max_num_batched_tokens=4))
    model.logits(batch_of((TOKENS, BLOCKS, 0, 3)))
    wide = batch_of((TOKENS, np.zeros(1 + (1 << 22), np.int32), 3, 4))
    assert_array_equal(model.logits(wide), at_once()[0][3:4])


@pytest.mark.parametrize("quantization", [None, "wint8"])
@pytest.mark.parametrize("rows", [3, 150])
def test_a_shard_of_a_matrix_gives_the_bits_of_the_whole(gpu_ops, quantization, rows):
    ops, matrix = gpu_ops(quantization=quantization), normal(0, 1000, 768)
    x = ops.tensors.from_numpy(normal(1, rows, 768))
    whole, shard = (
        ops.tensors.to_numpy(ops.linear(x, ops.load_matrix("w", lambda part=part: part)))
        for part in (matrix, matrix[875:])
    )
    assert_array_equal(shard, whole[:, 875:])


@pytest.mark.parametrize(("quantization", "exact"), [(None, False), (None, True), ("wint8", False)])
@pytest.mark.parametrize("inputs", [128, 1000])
def test_every_tiling_of_a_matmul_gives_the_same_bits(gpu_ops, quantization, exact, inputs):
    ops, x = gpu_ops(quantization=quantization), normal(0, 1100, inputs)
    weight = ops.load_matrix("w", lambda: normal(1, 200, inputs), exact=exact)
    bias = ops.tensors.from_numpy(normal(2, 200))
    most, *fewer = (
        ops.tensors.to_numpy(ops.linear(ops.tensors.from_numpy(x[:rows]), weight, bias))
        for rows in (1100, 300, 100, 40, 20, 1)
    )
    for y in fewer:
        assert_array_equal(y, most[: len(y)])


def test_a_shard_of_the_heads_gives_the_bits_of_all(gpu_ops):
    ops, qkv = gpu_ops(), normal(0, 300, 8 + 2 + 2, 128)
    norm, rotary = ops.tensors.from_numpy(normal(1, 128)), Rotary(np.geomspace(1, 1e-4, 64, dtype=np.float32))

    def attend(heads, kv_heads, taken):
        cache, x = dirty_cache(ops, KVLayout.uniform(1, kv_heads, 128, 16), 19), qkv[:, taken].reshape(300, -1)
        attention = Attention(heads, kv_heads, 128, 0.1, rotary, norm, norm)
        steps = [(x[start:end], batch_of((TOKENS, range(19), start, end))) for start, end in ((0, 299), (299, 300))]
        ys = (ops.paged_attention(ops.tensors.from_numpy(rows), attention, cache, 0, batch) for rows, batch in steps)
        return np.vstack([ops.tensors.to_numpy(y) for y in ys])

    assert_array_equal(attend(2, 1, [6, 7, 9, 11]), attend(8, 2, range(12))[:, 6 * 128 :])
