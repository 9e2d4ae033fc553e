"""The Arm kernels, run in an emulator on a copy of this process's memory, give the bits of this CPU's kernels."""

import ctypes
import shutil
import struct
import subprocess
from array import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cleave.ops.cpu import memory, program
from cleave.ops.cpu.instructions import ENTRY, RUN, START
from cleave.ops.cpu.library import object_code
from cleave.ops.cpu.targets import TARGETS
from cleave.ops.cpu.team import Team
from tests.ops.maths import Model, batch_of

COMPILER, EMULATOR, PAGE = "aarch64-linux-gnu-gcc", "qemu-aarch64", 4096
# Reads a call and then pages with their addresses, makes the call, and writes out the bytes asked for.
HOST = f"""
#include <stdio.h>
#include <sys/mman.h>
void {ENTRY}(long, long, long, long);
int main(void) {{
    long call[5];
    void *page;
    fread(call, sizeof call, 1, stdin);
    while (fread(&page, sizeof page, 1, stdin)) {{
        if (mmap(page, {PAGE}, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page) return 1;
        fread(page, {PAGE}, 1, stdin);
    }}
    {ENTRY}({START}, call[0], 0, 0);
    {ENTRY}({RUN}, call[0], call[1], call[2]);
    fwrite((void *)call[3], call[4], 1, stdout);
}}
"""


def pages_of(held):
    """The pages of some `Region`, and of all that it points to if it is a record."""
    owner, pages = held.owner, set()
    if isinstance(owner, tuple):
        owner, record = owner
        pages = pages.union(*(pages_of(field) for field in record if isinstance(field, memory.Region)))
    if isinstance(owner, array | np.ndarray):
        start, size = np.asarray(owner).ctypes.data, np.asarray(owner).nbytes
    else:
        start, size = owner.data_ptr(), int(np.prod(owner.shape)) * owner.element_size()
    return pages | set(range(start - start % PAGE, start + size, PAGE))


@pytest.mark.models
@pytest.mark.skipif(not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}")
@pytest.mark.parametrize("target", ["neon", "neon-dot"])
@pytest.mark.parametrize("quantization", [None, "wint8", "wint4"])
def test_arm_gives_the_same_bits(cpu_ops, cache_dir, tmp_path, monkeypatch, target, quantization):
    (tmp_path / "kernels.o").write_bytes(object_code(cache_dir, TARGETS[target]))
    command = [COMPILER, "-static", "-w", "-o", "host", "kernels.o", "-x", "c", "-", "-lm"]
    subprocess.run(command, input=HOST.encode(), cwd=tmp_path, check=True)
    records, calls, run = [], [], Team.run

    def copy_and_run(team, code, count):
        held = [team._record, code, *(field for record in records for field in record)]
        pages = set().union(*(pages_of(each) for each in held if isinstance(each, memory.Region)))
        image = b"".join(struct.pack("q", page) + ctypes.string_at(page, PAGE) for page in sorted(pages))
        calls.append((team._record.address, code.address, count, image))
        run(team, code, count)

    model, tokens = Model(cpu_ops(quantization=quantization, threads=1), blocks=32), np.arange(300) % Model.VOCABULARY
    monkeypatch.setattr(program, "encode", lambda record: records.append(record) or memory.encode(record))
    monkeypatch.setattr(Team, "run", copy_and_run)
    for start, end in ((0, 250), (250, 251), (251, 254), (254, 261)):
        result = model.forward(batch_of((tokens, range(32), start, end)))
        expected, (*call, image) = model.ops.tensors.to_numpy(result), calls.pop()
        asked = struct.pack("5q", *call, result.memory.address, expected.nbytes)
        for _ in range(5):  # status 1: a page's address was taken in the emulator, whose own layout is random
            emulated = subprocess.run([EMULATOR, tmp_path / "host"], input=asked + image, capture_output=True)
            if emulated.returncode != 1:
                break
        emulated.check_returncode()
        assert_array_equal(np.frombuffer(emulated.stdout, np.float32).reshape(expected.shape), expected)
