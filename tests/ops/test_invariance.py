"""On the CPU backend, a row's bits depend on its own sequence alone."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cleave.ops.base import Attention
from cleave.ops.cpu.targets import host_targets
from tests.ops.maths import Model, batch_of, blocks_of, ints, normal

LENGTH = 600  # three ranges of keys
TOKENS = np.random.default_rng(0).integers(0, Model.VOCABULARY, LENGTH)
BLOCKS = np.arange(-(-LENGTH // 16))


def in_chunks(model, *edges):
    logits = [model.logits(batch_of((TOKENS, BLOCKS, start, end))) for start, end in pairwise((0, *edges, LENGTH))]
    assert np.isfinite(logits[-1]).all()
    return np.vstack(logits)


@pytest.mark.parametrize("quantization", [None, "wint8", "wint4"])
def test_logits_and_kv_are_equal_at_any_chunking(cpu_ops, quantization):
    ops = cpu_ops(quantization=quantization, threads=2)
    whole = Model(ops)
    expected = in_chunks(whole)
    for edges in (np.cumsum(range(1, 35)), [97, *range(250, 262), 511, 513, *range(590, 600)]):
        chunked = Model(ops)
        assert_array_equal(in_chunks(chunked, *edges), expected)
        assert_array_equal(blocks_of(ops, chunked.cache), blocks_of(ops, whole.cache))


def test_a_sequence_is_equal_alone_and_in_a_batch(cpu_ops):
    ops = cpu_ops(threads=2)
    expected, model = in_chunks(Model(ops)), Model(ops)
    for step, (start, end) in enumerate(pairwise([0, 200, 520, 521, 522, 530])):
        others = [(TOKENS[::-1], [40 + 2 * n, 41 + 2 * n], 0, 1 + (7 * n + step) % 30) for n in range(step * 4 + 1)]
        batch = batch_of(*others[:2], (TOKENS, BLOCKS, start, end), *others[2:])
        first = batch.starts[len(others[:2])]
        assert_array_equal(model.logits(batch)[first : first + end - start], expected[start:end])


@pytest.mark.parametrize(("threads", "options"), [(3, {}), (7, {}), (2, {"block_size": 64}), (2, {"captured": False})])
def test_threads_block_size_and_capture_change_nothing(cpu_ops, threads, options):
    expected = in_chunks(Model(cpu_ops(threads=1)))
    assert_array_equal(in_chunks(Model(cpu_ops(threads=threads), **options), 100, 590, 598, 599), expected)


def test_a_segment_is_equal_alone_and_among_others(cpu_ops):
    ops, qkv, attention = cpu_ops(threads=3), normal(0, 700, 3 * 2 * 32), Attention(2, 2, 32, 0.2)

    def attend(rows, starts):
        return ops.tensors.to_numpy(ops.full_attention(ops.tensors.from_numpy(rows), attention, ints(starts)))

    assert_array_equal(attend(qkv[7:300], [0, 293]), attend(qkv, [0, 7, 300, 700])[7:300])


def test_a_sequence_of_nans_spoils_no_other(cpu_ops):
    ops, good = cpu_ops(), (TOKENS, [0], 0, 9)
    spoiled = batch_of((TOKENS, [1], 0, 3), good, media_rows=ints([1]), media=np.full((1, Model.WIDTH), np.nan))
    assert_array_equal(Model(ops).logits(spoiled)[3:], Model(ops).logits(batch_of(good)))


@pytest.mark.skipif(len(host_targets()) < 2, reason="needs a CPU that runs two targets")
@pytest.mark.parametrize("quantization", [None, "wint8", "wint4"])
def test_the_plainest_kernels_give_the_bits_of_the_fastest(cpu_ops, quantization):
    narrow, wide = (Model(cpu_ops(target, quantization=quantization)) for target in (host_targets()[-1], None))
    assert_array_equal(in_chunks(narrow, *np.cumsum(range(1, 9)), 599), in_chunks(wide))
