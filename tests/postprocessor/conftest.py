"""Postprocessors over each kind of tokenizer, and over each way that a vocabulary can spell the markers."""

import pytest

from tests.postprocessor.replies import MARKERS, Replier, write_model
from tests.tokenizers import write_byte_level, write_sentencepiece_model, write_sentencepiece_style

VOCABULARIES = {
    "markers in pieces": (write_byte_level, {}),
    "markers as plain tokens": (write_sentencepiece_style, {"added": MARKERS}),
    "markers as special tokens": (write_sentencepiece_model, {"special": MARKERS}),
}


@pytest.fixture(scope="package", params=VOCABULARIES)
def model(request, tmp_path_factory):
    write, tokens = VOCABULARIES[request.param]
    return Replier(write_model(tmp_path_factory.mktemp("model"), write, **tokens))


@pytest.fixture(scope="package")
def painter(model):
    return Replier(model.checkpoint, in_parts=True)


@pytest.fixture(scope="package")
def byte_level(tmp_path_factory):
    return Replier(write_model(tmp_path_factory.mktemp("model"), write_byte_level))


@pytest.fixture(scope="package")
def spaced(tmp_path_factory):
    return Replier(write_model(tmp_path_factory.mktemp("model"), write_sentencepiece_style))
