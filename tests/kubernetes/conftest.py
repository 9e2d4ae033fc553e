"""One control plane for the run, and a namespace for each test."""

import pytest

from tests.kubernetes.plane import ControlPlane, Namespace


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        running.start()
        yield running


@pytest.fixture
def namespace(plane):
    return Namespace(plane)
