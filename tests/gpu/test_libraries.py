"""Paddle and torch hold the same memory for the same kernels, so the engine gives the same bits through either."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

from cleave import LLM, StartupError
from cleave.ops.device import DeviceError
from cleave.resources.builds import choose_build, interpreting
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint
from tests.models.agreement import reference

EXPECTED = reference("families")
# In a process of its own, as in a worker: the two libraries bring CUDA libraries that need not agree.
PROGRAM = """
import json, sys
from cleave import LLM, SamplingParams

model, library, prompt = sys.argv[1:]
limits = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 1 << 20}
with LLM(model, device="gpu", tensor_library=library, gpu_memory_utilization=0.2, **limits) as llm:
    (result,) = llm.generate([json.loads(prompt)], SamplingParams(temperature=0, max_tokens=2, logprobs=5))
loaded, (output,) = [name for name in ("paddle", "torch") if name in sys.modules], result.outputs
print(json.dumps([loaded, output.token_ids, repr(output.logprobs)]))
"""


def require(library):
    try:
        choose_build(Settings(tensor_library=library), cuda=not interpreting())
    except StartupError as error:
        pytest.skip(error.message)


@pytest.fixture(scope="module")
def reply(tmp_path_factory):
    model = tiny_checkpoint("ernie4_5_moe", tmp_path_factory.mktemp("moe"))

    @functools.cache
    def through(library):
        command = [sys.executable, "-c", PROGRAM, model, library, json.dumps(EXPECTED["prompts"][0])]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    return through


@pytest.mark.parametrize("library", ["paddle", "torch"])
def test_a_library_alone_gives_the_tokens_of_transformers(reply, library):
    require(library)
    loaded, tokens, _ = reply(library)
    assert (loaded, tokens) == ([library], EXPECTED["ernie4_5_moe"][0]["tokens"][:2])


def test_both_give_the_same_bits(reply):
    require("paddle")
    require("torch")
    assert reply("paddle")[1:] == reply("torch")[1:]


@pytest.mark.skipif(interpreting(), reason="needs a GPU's memory")
def test_a_closed_model_gives_its_memory_back(device, tmp_path):
    free, total = device.memory()
    with LLM(tiny_checkpoint("llama", tmp_path), device="gpu", max_num_seqs=2, kv_cache_memory_bytes=total // 4):
        assert device.memory()[0] < free - total // 8
    assert device.memory()[0] > free - total // 8


def test_memory_is_aligned_and_apart(device):
    buffers = [device.allocate(size) for size in (0, 1, 1000, 3 << 20)]
    assert all(buffer.address and buffer.address % 16 == 0 for buffer in buffers)
    assert len({buffer.address for buffer in buffers}) == 4
    values = np.arange(250, dtype=np.int32)
    assert device.download(device.upload(values), np.int32).tolist() == values.tolist()


def test_too_much_memory_is_the_devices_error(device):
    with pytest.raises(DeviceError, match="out of memory"):
        device.allocate(1 << 50)
