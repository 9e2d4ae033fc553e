"""Models that have only a template and a vocabulary."""

import pytest

from cleave.preprocessor import template
from tests.formats.serving import server
from tests.reference.make_chats import Today


@pytest.fixture(scope="package")
def serve(tmp_path_factory):
    """By a template's name, or its source."""
    return server(tmp_path_factory)


@pytest.fixture(autouse=True)
def _today(monkeypatch):
    monkeypatch.setattr(template, "datetime", Today)
