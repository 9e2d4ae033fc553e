"""Preprocessors for real and tiny checkpoints."""

from functools import cache

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.preprocessor.asking import Model
from tests.reference.make_chats import SMOL2


@pytest.fixture(scope="session")
def published():
    """By hub id. Only the small files are downloaded."""
    return cache(Model)


@pytest.fixture(scope="session")
def smol2(published):
    return published(SMOL2)


@pytest.fixture
def tiny(tmp_path_factory):
    def make(family="llama", *, files=None, settings=None, **options):
        folder = tiny_checkpoint(family, tmp_path_factory.mktemp("model"), **options)
        for name, text in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        return Model(folder, cache_dir=folder / "cache", **(settings or {}))

    return make
