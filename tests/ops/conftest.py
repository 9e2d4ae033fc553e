"""Makes `Ops` that share the user's compiled kernels, and nothing else of their cache."""

import itertools

import pytest

from cleave.ops.cpu.library import object_code
from cleave.ops.cpu.ops import CpuOps
from cleave.ops.cpu.targets import host_targets
from cleave.ops.reference.ops import ReferenceOps
from cleave.settings import Settings


@pytest.fixture
def cache_dir(tmp_path):
    kept = Settings().cache_folder
    object_code(kept, host_targets()[0])
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(kept / "kernels")
    return tmp_path / "cache"


@pytest.fixture
def cpu_ops(cache_dir):
    keys = itertools.count()

    def make(target=None, key=None, decodes=False, **flags):
        settings = Settings(cache_dir=cache_dir, **flags)
        return CpuOps(settings, key or str(next(keys)), target or host_targets()[0], decodes=decodes)

    return make


@pytest.fixture(params=["kernels", "reference"])
def ops(request):
    return request.getfixturevalue("cpu_ops")() if request.param == "kernels" else ReferenceOps()
