"""The long storm, and a short one of only the faults in where KV is kept."""

import os

import pytest

from tests.chaos.kv_faults import KVFaults
from tests.chaos.site import Site
from tests.chaos.storm import FAULTS, Storm

pytestmark = pytest.mark.chaos

SEED = int(os.environ.get("CHAOS_SEED", "1"))


async def test_no_request_fails_or_changes_under_200_faults():
    counts = ("--prefill", 2, "--decode", 2, "--preprocessors", 2, "--postprocessors", 2)
    keys = ("none", "other")
    flags = ("--max-num-seqs", 12, "--kv-cache-memory-bytes", "256MiB", "--grace-period", 0.5, "--api-key", *keys)
    with KVFaults() as kv, Site(*counts, *flags, *kv.flags, env=kv.env) as site:
        storm = Storm(site, SEED, variants=6, heavy=True, keys=keys, kinds=FAULTS + kv.kinds, kv=kv)
        try:
            await storm.run(faults=200, requests=2000, clients=16)
        finally:
            print(storm.report())


async def test_no_request_fails_or_changes_when_holders_and_the_disk_fail():
    flags = ("--prefill", 2, "--decode", 2, "--kv-cache-memory-bytes", "64MiB", "--max-model-len", 1024)
    with KVFaults() as kv, Site(*flags, *kv.flags, env=kv.env) as site:
        storm = Storm(site, SEED, variants=1, kinds=kv.kinds, kv=kv)
        try:
            await storm.run(faults=2 * len(kv.kinds), requests=60, clients=6)
        finally:
            print(storm.report())
        assert "from the source 'peer' is done without" in site.cluster.log and "is damaged" in site.cluster.log
