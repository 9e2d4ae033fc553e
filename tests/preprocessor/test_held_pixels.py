"""The pixels that a preprocessor holds for requests are bounded."""

import pytest

from cleave.errors import Overloaded
from cleave.preprocessor.service import HeldPixels
from cleave.v1.preprocessor_pb2 import Pixels

PICTURE = Pixels(shape=[1, 2, 10, 3], data=bytes(60))


def test_pictures_past_the_budget_are_refused_until_others_have_gone():
    held = HeldPixels(most_bytes=130)
    with held.holding({b"a": PICTURE}):
        with held.holding({b"a": PICTURE, b"b": PICTURE}), held.holding({}):
            with pytest.raises(Overloaded), held.holding({b"c": PICTURE}):
                pass
            assert set(held.by_digest) == {b"a", b"b"}
        with held.holding({b"c": PICTURE}):
            assert set(held.by_digest) == {b"a", b"c"}
    assert not held.by_digest
