"""The long storm."""

import os

import pytest

from tests.chaos.site import Site
from tests.chaos.storm import Storm

pytestmark = pytest.mark.chaos


async def test_no_request_fails_or_changes_under_200_faults():
    counts = ("--prefill", 2, "--decode", 2, "--preprocessors", 2, "--postprocessors", 2)
    keys = ("none", "other")
    flags = ("--max-num-seqs", 12, "--kv-cache-memory-bytes", "256MiB", "--grace-period", 0.5, "--api-key", *keys)
    with Site(*counts, *flags) as site:
        storm = Storm(site, seed=int(os.environ.get("CHAOS_SEED", "1")), variants=6, heavy=True, keys=keys)
        try:
            await storm.run(faults=200, requests=2000, clients=16)
        finally:
            print(storm.report())
