"""Fixtures that all tests share."""

import pytest
from hypothesis import HealthCheck, settings

from cleave.checkpoint.source import open_checkpoint
from cleave.settings import Settings
from tests.cluster.launch import SMOL, Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    return open_checkpoint(Settings(model=SMOL), weights=True).folder


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as running:
        yield running
