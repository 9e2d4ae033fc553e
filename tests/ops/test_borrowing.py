"""Mapped memory in Paddle's hands."""

import subprocess
import sys
import weakref

import numpy as np
import pytest

from cleave.ops.paddle_tensors import borrow

# In a process of its own: the deadlock holds the GIL, so no timeout inside it could fire.
PROGRAM = """
import mmap, pathlib, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from cleave.ops.base import KVLayout
from cleave.ops.paddle_tensors import PaddleTensors
from cleave.ops.cpu.weights import WeightStore

store, layout = WeightStore(pathlib.Path(sys.argv[1]), "key", None), KVLayout.uniform(1, 1, 32, 16)

def load_and_drop(_):
    store.load("w", 1, lambda _: np.ones((64, 64), np.float32))
    PaddleTensors().kv_cache(np.frombuffer(mmap.mmap(-1, layout.block_bytes), np.uint8)[None], layout)

with ThreadPoolExecutor(4) as pool:
    list(pool.map(load_and_drop, range(1000)))
"""


@pytest.mark.chaos
def test_threads_load_and_drop_weights_and_pools_at_once(tmp_path):
    assert subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], timeout=120).returncode == 0


def test_a_borrowed_array_is_shared_and_lasts_as_long_as_the_tensor():
    array = np.zeros(4, np.float32)
    tensor, alive = borrow(array), weakref.ref(array)
    array[2] = 7
    del array
    assert alive() is not None and tensor.tolist() == [0, 0, 7, 0]
    del tensor
    assert alive() is None
