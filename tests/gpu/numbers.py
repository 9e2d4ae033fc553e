"""Comparing results that have passed through bfloat16."""

import numpy as np
from ml_dtypes import bfloat16

from tests.ops.maths import Model


def rounded(x):
    """As a product reads it."""
    return x.astype(bfloat16).astype(np.float32)


def assert_near(actual, expected, error):
    """Row by row, in the Euclidean norm and relative to the expected row."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    assert (errors <= error).all(), f"row {np.argmax(~(errors <= error))} of {len(errors)}: {errors.max()}"


def dirty_cache(ops, layout, blocks):
    """All NaN, as the worst that an earlier owner can leave in a block."""
    return ops.tensors.kv_cache(ops.device.upload(np.full(blocks * layout.block_bytes, 0xFF, np.uint8)), layout)


def blocks_of(ops, cache):
    return ops.device.download(cache.memory, np.uint8).reshape(cache.blocks, -1)


class GpuModel(Model):
    def make_cache(self, layout, blocks):
        return dirty_cache(self.ops, layout, blocks)
