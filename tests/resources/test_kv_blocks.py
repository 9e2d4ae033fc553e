"""A GPU's pool is the worker's share less its weights and a step, and what cannot fit is refused with advice."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.resources.kv_blocks import pool_blocks
from cleave.resources.memory import GPU_CONTEXT_BYTES, gpu_activation_bytes
from cleave.settings import Settings
from tests.checkpoints import tiny_checkpoint

GIB = 1 << 30


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """For the KV of Llama 3 8B, 512 blocks a GiB, on a GPU of 80 GiB. `taken` GiB are the weights and a step."""
    small = open_checkpoint(Settings(model=str(tiny_checkpoint("llama", tmp_path_factory.mktemp("m")))), weights=True)
    config = replace(small.config, layers=32, kv_heads=8, head_size=128)

    def size(*, taken=20, free=64, length=8192, heads=8, **flags):
        settings, checkpoint = Settings(device="gpu", **flags), replace(small, config=config, max_model_len=length)
        weights = taken * GIB - GPU_CONTEXT_BYTES - gpu_activation_bytes(checkpoint, settings)
        gpu = SimpleNamespace(
            name="GPU", architecture="sm_90", allocated=weights, memory=lambda: (free * GIB, 80 * GIB)
        )
        return pool_blocks(settings, checkpoint, KVLayout.uniform(32, heads, 128, 16), gpu)

    return size


def test_the_pool_is_the_rest_of_the_share_whatever_others_have_taken_yet(blocks):
    assert blocks() == (72 - 20) * 512
    assert blocks(gpu_memory_utilization=0.5) == blocks(gpu_memory_utilization=0.5, free=21) == (40 - 20) * 512
    assert blocks(heads=2) == (72 - 20) * 512 * 4


def test_a_size_in_bytes_overrides_the_share_and_is_the_whole_groups(blocks):
    assert blocks(kv_cache_memory_bytes=60 * GIB) == blocks(kv_cache_memory_bytes=60 * GIB, heads=2) == 60 * 512


def test_a_share_too_small_for_one_sequence_names_a_length_that_fits(blocks):
    with pytest.raises(StartupError, match=r"40.0 GiB of 80.0 GiB.* --max-model-len 16128, or raise --gpu-memory-util"):
        blocks(gpu_memory_utilization=0.5, taken=38, length=131_072)
    assert blocks(gpu_memory_utilization=0.5, taken=38, length=16_128) == 1024


def test_weights_that_fill_the_gpu_get_only_advice_that_can_help(blocks):
    with pytest.raises(
        StartupError, match=r"needs. You can raise --tensor-parallel-size, or pass --quantization wint8"
    ):
        blocks(taken=80)


@pytest.mark.parametrize(
    ("flags", "flag"), [({}, "--gpu-memory-utilization"), ({"kv_cache_memory_bytes": 30 * GIB}, "--kv-cache-memory")]
)
def test_a_gpu_that_others_have_filled_is_refused(blocks, flags, flag):
    with pytest.raises(StartupError, match=f"30.0 GiB of 80.0 GiB free.* Lower {flag}"):
        blocks(free=30, **flags)
