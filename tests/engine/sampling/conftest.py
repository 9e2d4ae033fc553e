"""Samplers over two small vocabularies: one has a token for each marker, and the other spells them out."""

import pytest

from cleave.engine.sampling import host
from tests.engine.sampling.scripted import Rig, small_tokenizer


@pytest.fixture(scope="session")
def choose():
    return host.choose


@pytest.fixture(scope="session")
def rig(tmp_path_factory, choose):
    return Rig(small_tokenizer(tmp_path_factory.mktemp("whole"), "<think>", "</think>"), choose)


@pytest.fixture(scope="session")
def spelled(tmp_path_factory, choose):
    return Rig(small_tokenizer(tmp_path_factory.mktemp("spelled"), "</", "think", ">Sure", ">\n"), choose)


@pytest.fixture(params=["rig", "spelled"])
def either(request):
    return request.getfixturevalue(request.param)
