"""KV that a GPU's pool has evicted comes back from the host's memory or the disk, bit for bit."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import make_job, make_start, tokens
from tests.workers import Hosted, link_to

BLOCK_BYTES = 8192
FLAGS = {"device": "gpu", "max_model_len": 48, "max_num_seqs": 1, "max_num_batched_tokens": 64, "speculative_tokens": 0}


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_an_evicted_prompt_is_not_computed_again(tmp_path, tier):
    model = tiny_checkpoint("llama", tmp_path / "model")
    below = {"kv_host_bytes": 1 << 20} if tier == "host" else {"kv_disk_dir": tmp_path / "kv"}
    first, *others = (make_start(make_job(tokens(40, seed), 2)) for seed in (1, 2, 3))
    async with (
        Hosted("decode", model, kv_cache_memory_bytes=4 * BLOCK_BYTES, **FLAGS, **below) as worker,
        link_to(worker.member) as link,
    ):
        (computed,) = await link.generate(first)
        for other in others:
            await link.generate(other)
        (again,) = await link.generate(first)
        await worker.idle()
    assert again == computed and (computed.cached_tokens, again.cached_tokens) == (0, 32)
    assert worker.load.blocks_received == 2
