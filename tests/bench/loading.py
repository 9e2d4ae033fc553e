"""Peak memory while a model loads, as a ratio to the size of its weights. Linux only.

python tests/bench/loading.py [MODEL]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from cleave.checkpoint.source import open_checkpoint
from cleave.models.loading import load_model
from cleave.ops.choose import make_ops
from cleave.settings import Settings


def resident(field):
    """VmRSS is now and VmHWM the peak; both count the mapped pages of files."""
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def measure(title, settings):
    checkpoint = open_checkpoint(settings, weights=True, progress=True)
    ops = make_ops(settings, checkpoint.key, role="offline")
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, started = resident("VmRSS"), time.monotonic()
    load_model(checkpoint, ops, settings)
    peak, size = resident("VmHWM") - before, checkpoint.weight_bytes
    print(f"{title}: {time.monotonic() - started:.1f} s, peak {peak >> 20} MiB = {peak / size:.2f} x {size >> 20} MiB")


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
    with tempfile.TemporaryDirectory() as cache:
        for title in ("first start, packing", "second start"):
            measure(title, Settings(model=model, cache_dir=cache))
