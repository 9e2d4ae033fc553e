"""The pixels that a preprocessor holds for requests are bounded."""

import pytest

from cleave.errors import Overloaded
from cleave.preprocessor.service import HeldPixels
from cleave.v1.preprocessor_pb2 import Pixels

IMAGE = Pixels(shape=[1, 2, 10, 3], data=bytes(60))


def test_images_past_the_budget_are_refused_until_others_have_gone():
    held = HeldPixels(most_bytes=130)
    with held.holding("one", {b"a": IMAGE}):
        with held.holding("one", {b"a": IMAGE, b"b": IMAGE}), held.holding("one", {}):
            with pytest.raises(Overloaded), held.holding("one", {b"c": IMAGE}):
                pass
            assert set(held.by_digest) == {b"a", b"b"}
        with held.holding("one", {b"c": IMAGE}):
            assert set(held.by_digest) == {b"a", b"c"}
    assert not held.by_digest


def test_a_caller_that_fills_the_budget_neither_keeps_another_out_nor_shows_it_what_it_holds():
    held = HeldPixels(most_bytes=250)
    with held.holding("one", dict.fromkeys([b"a", b"b", b"c", b"d"], IMAGE)):
        with held.holding("two", {b"a": IMAGE}), held.holding("two", {b"e": IMAGE}):
            for digest in (b"b", b"f"):
                with pytest.raises(Overloaded), held.holding("two", {digest: IMAGE}):
                    pass
        assert set(held.by_digest) == {b"a", b"b", b"c", b"d"}
