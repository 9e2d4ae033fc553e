"""A tiny model, and the engine whose results the others must give."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import load


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def plain(model):
    """Nothing is reused, cut or speculated."""
    return load(model, enable_prefix_caching=False, speculative_tokens=0)
