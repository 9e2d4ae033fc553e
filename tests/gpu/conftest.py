"""These tests run on the first GPU where there is one, and else in Triton's interpreter."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cleave.ops.device import DeviceError
from cleave.ops.gpu.driver.api import Driver
from cleave.resources.backend import open_device
from cleave.settings import Settings

HERE = Path(__file__).parent


def has_gpu():
    try:
        Driver(0)
    except DeviceError:
        return False
    return True


def pytest_ignore_collect(config):
    """Other suites run without Triton, and their servers must not start in its interpreter."""
    return None if wanted(config) else True


def wanted(config):
    return "gpu" in config.getoption("markexpr").replace("not gpu", "")


def pytest_configure(config):
    # Triton reads this when a kernel is defined.
    if wanted(config) and "triton" not in sys.modules and find_spec("triton") and not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_itemcollected(item):
    if item.path.is_relative_to(HERE):
        item.add_marker("gpu")


@pytest.fixture(scope="session")
def device():
    return open_device(Settings(device="gpu"))


@pytest.fixture(scope="session")
def gpu_ops(device):
    from cleave.ops.gpu.ops import GpuOps

    return lambda **fields: GpuOps(Settings(device="gpu", **{"max_num_batched_tokens": 256} | fields), device)


@pytest.fixture
def ops(gpu_ops):
    return gpu_ops()
