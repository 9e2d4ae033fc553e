import contextlib

import pytest

from tests.cluster.launch import Redis
from tests.cluster.site import Site


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
async def site(redis):
    async with contextlib.AsyncExitStack() as stack:
        yield Site(redis.url, stack)
