"""What would lead a kernel out of its memory is refused before it runs."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.ops.maths import Model, batch_of, ints, normal

GOOD = batch_of((range(20), [0, 1], 0, 20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": GOOD.token_ids + Model.VOCABULARY - 19}, "outside the vocabulary"),
        ({"token_ids": GOOD.token_ids - 1}, "outside the vocabulary"),
        ({"token_ids": GOOD.token_ids[1:]}, "one token id for each position"),
        ({"block_tables": ints([[0, 4]])}, "outside the KV cache"),
        ({"block_tables": ints([[0, -1]])}, "outside the KV cache"),
        ({"block_tables": ints([[0]])}, "past its block table"),
        ({"positions": GOOD.positions[::-1]}, "not consecutive"),
        ({"starts": ints([0, 21])}, "do not cover the rows"),
        ({"output_rows": ints([20])}, "not in the batch"),
        ({"rotary_positions": GOOD.positions}, "three axes"),
        ({"media_rows": ints([1, 2]), "media": np.zeros((1, Model.WIDTH))}, "media do not fit"),
    ],
)
def test_a_bad_batch_is_refused_and_the_next_one_runs(cpu_ops, change, message):
    model = Model(cpu_ops(), blocks=4)
    expected = model.logits(GOOD)
    with pytest.raises(ValueError, match=message):
        model.logits(replace(GOOD, **change))
    assert_array_equal(model.logits(GOOD), expected)


def test_shapes_that_do_not_fit_are_refused(cpu_ops):
    ops = cpu_ops()
    x, weight = ops.tensors.from_numpy(normal(0, 3, 8)), ops.load_matrix("w", lambda: normal(0, 4, 9))
    with pytest.raises(ValueError, match="Rows of 8 numbers were given where 9 are needed"):
        ops.linear(x, weight)
    with pytest.raises(ValueError, match="numbers of rows differ"):
        ops.add(x, ops.tensors.from_numpy(normal(0, 2, 8)))
    with pytest.raises(ValueError, match=r"\[7\] was given where \[8\] is needed"):
        ops.rms_norm(x, ops.tensors.from_numpy(np.ones(7)), 1e-5)
    with pytest.raises(ValueError, match="7 numbers are not both operands"):
        ops.gate(ops.tensors.from_numpy(normal(0, 2, 7)), "silu")


def test_a_captured_pass_runs_its_python_only_when_batches_outgrow_it(cpu_ops):
    ops, calls, table = cpu_ops(), [], normal(0, 600, 8)
    weight = ops.load_matrix("w", lambda: table)
    forward = ops.capture(lambda batch: calls.append(len(batch.positions)) or ops.embed(weight, batch))
    for rows in (1, 200, 5, 600, 1, 300):
        assert_array_equal(ops.tensors.to_numpy(forward(batch_of((range(rows), [0], 0, rows)))), table[:rows])
    assert calls == [1, 600]
