"""The conformance suite, on the GPU backend."""

from tests.ops.test_conformance import *  # noqa: F403
