"""Adapters' copies go to a cache folder of the tests' own."""

import pytest

from cleave.ops.cpu.library import object_code
from cleave.ops.cpu.targets import host_targets
from cleave.settings import Settings


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    kept, folder = Settings().cache_folder, tmp_path_factory.mktemp("cache")
    object_code(kept, host_targets()[0])
    (folder / "kernels").symlink_to(kept / "kernels")
    return folder
