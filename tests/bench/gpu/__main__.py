"""Checks invariance and measures on a GPU, with no network and no weights. The peers need torch."""

import argparse
import multiprocessing
import os
import sys
import time
from functools import partial
from importlib.util import find_spec

from cleave.errors import StartupError
from cleave.resources.backend import open_device
from cleave.settings import Settings
from tests.bench.gpu import engines, kv_transfer, sampling, timing
from tests.bench.gpu.shapes import ERNIE, LLAMA
from tests.bench.measure import table


def steps(name, quantization, device):
    nominal, copied = timing.bandwidths(device)
    print(f"Memory: {nominal / 1e12:.2f} TB/s by its clock, and {copied / 1e12:.2f} TB/s in a copy.")
    engine = engines.open_engine(name, quantization)
    fault = engines.variance(engine, name)
    one, many = (engines.decode_seconds(engine, name, sequences) for sequences in (1, 64))
    read, prefill = engines.step_bytes(name, quantization) / one, engines.prefill_seconds(engine, name)
    header = "Batch 1 (ms)", "Of nominal bandwidth", "Of a copy's", "Batch 64 (ms)", f"{engines.PROMPT} tokens (ms)"
    figures = one * 1e3, f"{read / nominal:.0%}", f"{read / copied:.0%}", many * 1e3, prefill * 1e3
    table(("Model", "Weights", "Invariant", *header), (name, quantization or "bfloat16", not fault, *figures))
    if fault:
        sys.exit(f"{name} is not shown to be invariant: {fault}.")


def kernels(device):
    if find_spec("torch") is None:
        print("The kernels are not compared with cuBLAS and torch's attention, since torch is not installed.")
        return
    from tests.bench.gpu.kernels import attention, products

    products(device)
    attention(device)


def kv_transfers(device):
    lines = [
        (transport, result.size >> 20, result.prefill * 1e3, result.fetch * 1e3, f"{result.share:.1%}")
        for transport, result in kv_transfer.measure(device, LLAMA).items()
    ]
    table(("KV transfer", "KV (MiB)", "Prefill alone (ms)", "With the KV transfer (ms)", "Added"), *lines)


PARTS = {
    "llama": partial(steps, LLAMA, None),
    "wint8": partial(steps, LLAMA, "wint8"),
    "ernie": partial(steps, ERNIE, None),
    "kernels": kernels,
    "kv_transfer": kv_transfers,
    "sampling": sampling.measure,
}


def run(part):
    try:
        device = open_device(Settings(device="gpu"))
    except StartupError as error:
        sys.exit(f"This benchmark needs a GPU. {error.message}")
    print(f"## {part}, on {device.name} through {device.library.name}\n", flush=True)
    PARTS[part](device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parts, began = parser.parse_args().parts, time.monotonic()
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("the interpreter's speed means nothing: unset TRITON_INTERPRET")
    failed = []
    for part in parts or PARTS:
        # Each in its own process, as tensor libraries keep the memory that they have had.
        process = multiprocessing.get_context("fork").Process(target=run, args=(part,))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(part)
    print(f"That took {time.monotonic() - began:.0f} s.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
