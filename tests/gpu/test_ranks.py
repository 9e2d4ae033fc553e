"""Two ranks of the GPU kernels give the bits of one: over NCCL on two GPUs, or in the interpreter over gloo."""

import pytest

from cleave.kv.gpu import GpuMemory
from cleave.ops.device import DeviceError
from cleave.ops.gpu.driver.api import Driver
from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import generate, load, make_job, make_start, tokens

FLAGS = {"device": "gpu", "max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 2}
FLAGS |= {"kv_cache_memory_bytes": 1 << 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A dense layer and an MoE layer, with widths that two ranks do not divide."""
    shape = {"num_hidden_layers": 2, "vocab_size": 509, "intermediate_size": 51, "moe_num_experts": 5}
    return tiny_checkpoint("ernie4_5_moe", tmp_path_factory.mktemp("model"), tie_word_embeddings=True, **shape)


@pytest.fixture(scope="module")
def pair(device):
    if device.library.name != "paddle":
        pytest.skip("Ranks need Paddle.")
    with pytest.MonkeyPatch.context() as patch:
        if device.architecture == "interpreter":
            # Rank 0 cannot map the interpreter's memory of another process. Only KV transfers and forks need that.
            patch.setattr(GpuMemory, "join", lambda self, place: None)
        else:
            try:
                Driver(1)
            except DeviceError:
                pytest.skip("NCCL needs a GPU for each rank.")
        yield


def replies(model, **flags):
    """The first prompt takes two steps, and each later token is fed back on the device."""
    local = load(model, **FLAGS | flags)
    try:
        return generate(local, make_start(make_job(tokens(19), 3), 0), make_start(make_job(tokens(4), 2), 1))
    finally:
        local.close()


@pytest.fixture(scope="module")
def expected(pair, model):
    return replies(model)


@pytest.mark.parametrize("experts", [False, True], ids=["tensor", "expert"])
def test_two_ranks_give_the_bits_of_one(model, expected, experts):
    assert [len(result.scores) for result in expected.values()] in ([3, 2], [2, 3])
    assert replies(model, tensor_parallel_size=2, enable_expert_parallel=experts) == expected
