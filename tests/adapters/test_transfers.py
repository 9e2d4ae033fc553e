"""After a KV transfer only the head is left to run, and an adapter may change that too."""

import pytest

from cleave.adapters.store import open_adapter
from cleave.settings import Settings
from tests.adapters.folders import write_adapter, write_base
from tests.engine.jobs import generate, load, make_job, make_start, tokens
from tests.engine.pairs import PREFILL, Pair


@pytest.mark.parametrize("ranks", [1, 2])
def test_first_tokens_that_share_a_step_have_each_their_own_adapter_and_grammar(tmp_path, cache_dir, ranks):
    base, settings = write_base("head", tmp_path / "base"), Settings(cache_dir=cache_dir)
    one, other = (
        open_adapter(settings, str(write_adapter("head", tmp_path / seed, base, seed=seed)))[0] for seed in "ab"
    )
    flags = {"cache_dir": cache_dir, "max_model_len": 64, "kv_cache_memory_bytes": 1 << 20}
    plain, decode = load(base, enable_prefix_caching=False, **flags), load(base, tensor_parallel_size=ranks, **flags)
    kinds = [{"adapter": other}, {}, {"adapter": one}, {"adapter": other, "grammar": "start: /[a-z]{40}/"}]
    starts = [make_start(make_job(tokens(32), **kind), stream, prefill=PREFILL) for stream, kind in enumerate(kinds)]
    expected = generate(plain, *starts)
    assert len({expected[stream].scores[0].logprob for stream in range(4)}) == 4
    for adapter in (one, other):
        decode.engine.adapters.preload(adapter)
    pair = Pair(plain, decode)
    pair.write = lambda pinned, values: decode.engine.memory.write(pinned.blocks, values)
    for start in starts:
        pair.streams.start(0, start)
    pair.run()
    for _ in starts:
        pair.deliver()
    while len(pair.streams):
        pair.step()
    assert pair.results == expected
    decode.close()
