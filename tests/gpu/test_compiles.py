"""Every kernel compiles to machine code for Ampere and for Hopper."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cleave.ops.gpu


def kernel_names():
    """A kernel, unlike a function that kernels call, waits for the kernel before it."""
    sources = (path.read_text() for path in Path(cleave.ops.gpu.__file__).parent.rglob("*.py"))
    functions = [function for source in sources for function in source.split("@jit\ndef ")[1:]]
    return {function.partition("(")[0] for function in functions if re.search(r"^    begin\(\)$", function, re.M)}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    command = [sys.executable, "-m", "tests.gpu.compiling", str(capability)]
    ran = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert {"linear", "attend", "route"} <= kernel_names() <= set(ran.stdout.split())
