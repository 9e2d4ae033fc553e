"""The front end chooses devices and budgets memory on hosts that have no tensor library."""

import subprocess
import sys

IMPORT_ALL = """
import importlib, pkgutil, sys
import cleave.resources
for module in pkgutil.iter_modules(cleave.resources.__path__, "cleave.resources."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_resources_load_no_tensor_library_and_no_compiler():
    loaded = subprocess.run(
        [sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "cleave.resources.backend" in loaded
    assert not {"paddle", "numba", "llvmlite", "torch", "triton"} & set(loaded)
