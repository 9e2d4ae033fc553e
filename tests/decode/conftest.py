"""The model that these tests share, and what it says when nothing is in the way."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import generate, load


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def undisturbed(model):
    engine = load(model, enable_prefix_caching=False, speculative_tokens=0)
    return lambda *starts: [result for start in starts for _, result in sorted(generate(engine, start).items())]
