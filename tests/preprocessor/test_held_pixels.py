"""The pixels that a preprocessor holds for requests are bounded."""

import pytest

from cleave.errors import Overloaded
from cleave.preprocessor.service import HeldPixels
from cleave.v1.preprocessor_pb2 import Pixels

IMAGE = Pixels(shape=[1, 2, 10, 3], data=bytes(60))


def test_images_past_the_budget_are_refused_until_others_have_gone():
    held = HeldPixels(most_bytes=130)
    with held.holding({b"a": IMAGE}):
        with held.holding({b"a": IMAGE, b"b": IMAGE}), held.holding({}):
            with pytest.raises(Overloaded), held.holding({b"c": IMAGE}):
                pass
            assert set(held.by_digest) == {b"a", b"b"}
        with held.holding({b"c": IMAGE}):
            assert set(held.by_digest) == {b"a", b"c"}
    assert not held.by_digest
