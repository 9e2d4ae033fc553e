"""Peak memory while a decoder loads and takes its first step, as a ratio to the size of its weights. Linux only.

python tests/bench/loading.py [MODEL]
"""

import gc
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cleave.checkpoint.source import open_checkpoint
from cleave.models.loading import load_model
from cleave.ops.base import Batch
from cleave.resources.backend import make_ops
from cleave.settings import Settings


def resident(field):
    """VmRSS is now and VmHWM the peak; both count the mapped pages of files."""
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def step(model, ops):
    """Mapped weights count only once they have been used."""
    layout, rows = model.layout, np.arange(128, dtype=np.int32)
    table = rows[None, : len(rows) // layout.block_size]
    cache = ops.tensors.kv_cache(np.zeros((table.size, layout.block_bytes), np.uint8), layout)
    model.logits(model.forward(Batch(rows * 97, rows, np.array([0, len(rows)], np.int32), table, rows[-1:]), cache))


def measure(title, settings):
    checkpoint = open_checkpoint(settings, weights=True, progress=True)
    ops = make_ops(settings, checkpoint.key, role="offline")
    gc.collect()  # unmaps the last run's model
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, started = resident("VmRSS"), time.monotonic()
    step(load_model(checkpoint, ops, settings), ops)
    peak, size = resident("VmHWM") - before, checkpoint.weight_bytes
    print(f"{title}: {time.monotonic() - started:.1f} s, peak {peak >> 20} MiB = {peak / size:.2f} x {size >> 20} MiB")


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as cache:
        kernels = Settings().cache_folder / "kernels"  # shared, so that they are not compiled again
        kernels.mkdir(parents=True, exist_ok=True)
        (Path(cache) / "kernels").symlink_to(kernels)
        for title in ("first start, packing", "second start"):
            measure(title, Settings(model=model, cache_dir=cache))
