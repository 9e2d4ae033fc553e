"""Every kernel compiles to machine code for Ampere and for Hopper."""

import json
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


@pytest.fixture(scope="module", params=[80, 90], ids="sm_{}".format)
def compiled(request):
    command = [sys.executable, "-m", "tests.gpu.compiling", str(request.param)]
    ran = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_every_kernel_compiles(compiled):
    assert {"linear", "attend", "route"} <= kernel_names() <= {name for name, _ in compiled}


def test_all_tilings_of_a_matmul_use_one_instruction(compiled):
    instructions = {tuple(instruction) for _, instruction in compiled if instruction}
    assert sorted(weights for weights, *_ in instructions) == ["*bf16", "*i8"], instructions


CACHED = """
import pathlib, sys
from cleave.ops.gpu.driver.compiler import compile_variant
from cleave.ops.gpu.sampling import GpuSampler
from tests.gpu.compiling import SHARED_BYTES, Collector

device = Collector(80)
GpuSampler(device, None, device.allocate(64), 512)
variant = next(each for each in device.variants if each.kernel.fn.__name__ == "fill")
first = compile_variant(variant, 80, SHARED_BYTES[80])
(code,) = pathlib.Path(sys.argv[1]).glob("*/*.cubin")
made = code.stat().st_ino
assert compile_variant(variant, 80, SHARED_BYTES[80]) == first and code.stat().st_ino == made
for path in (code, code.with_suffix(".json"), code.with_name("__grp__fill.json")):
    path.write_bytes(bytes(path.stat().st_size))
    assert compile_variant(variant, 80, SHARED_BYTES[80]) == first
"""


def test_a_kernel_is_compiled_again_only_when_its_files_are_damaged(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", CACHED, tmp_path], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
