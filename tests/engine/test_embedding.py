"""Hidden states become embeddings, from causal models and encoders."""

import json
from pathlib import Path

import numpy as np
import pytest

from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.v1.inference_pb2 import Pooling
from cleave.v1.job_pb2 import Job
from tests.checkpoints import tiny_checkpoint
from tests.engine.jobs import generate, load, make_job, make_start, tokens


@pytest.fixture(scope="module", params=["llama", "headless", "bert"])
def engine(request, tmp_path_factory):
    fields = {"architectures": ["LlamaModel"]} if request.param == "headless" else {}
    folder = tiny_checkpoint("llama" if fields else request.param, tmp_path_factory.mktemp(request.param), **fields)
    return load(folder, max_num_batched_tokens=32, max_model_len=128, kv_cache_memory_bytes=8 * 8192)


def embedded(engine, *prompts, **pooling):
    embeddings = engine.embed([Job(token_ids=prompt, pooling=Pooling(**pooling)) for prompt in prompts], {})
    return [np.array(embedding.values).reshape(-1, embedding.dimensions) for embedding in embeddings]


def test_each_method_reduces_the_states_of_all_tokens(engine):
    (states,) = embedded(engine, tokens(50), method=Pooling.ALL)
    assert states.shape == (50, engine.engine.checkpoint.config.hidden_size)
    for method, expected in [
        (Pooling.CLS, states[0]),
        (Pooling.LAST, states[-1]),
        (Pooling.MEAN, states.mean(0)),
        (Pooling.MAX, states.max(0)),
    ]:
        assert embedded(engine, tokens(50), method=method)[0][0] == pytest.approx(expected, abs=1e-6)


def test_dimensions_are_cut_before_normalizing(engine):
    (states,) = embedded(engine, tokens(5), method=Pooling.ALL)
    (short,) = embedded(engine, tokens(5), method=Pooling.ALL, dimensions=3, normalize=True)
    assert short == pytest.approx(states[:, :3] / np.sqrt((states[:, :3] ** 2).sum(1))[:, None], abs=1e-6)


def test_more_jobs_than_the_pool_holds_equal_each_alone_and_leave_nothing(engine):
    prompts = [tokens(length) for length in (1, 100, 5, 17, 128, 9, 64)]
    for prompt, together in zip(prompts, embedded(engine, *prompts, method=Pooling.MEAN), strict=True):
        assert (together == embedded(engine, prompt, method=Pooling.MEAN)[0]).all()
    load = engine.engine.load()
    assert (load.blocks_held, load.blocks_cached, load.queued_tokens) == (0, 0, 0)


def test_one_bad_job_fails_the_call_and_leaves_nothing(engine):
    with pytest.raises(ContextLengthExceeded):
        embedded(engine, tokens(5), tokens(129), method=Pooling.MEAN)
    assert engine.engine.load().queued_tokens == 0


def test_minilm_agrees_with_sentence_transformers_and_cannot_generate():
    expected = json.loads((Path(__file__).parents[1] / "reference/minilm.json").read_text())
    engine, cases = load(expected["model"]), expected["cases"]
    vectors = embedded(engine, *(case["prompt"] for case in cases), method=Pooling.MEAN, normalize=True)
    assert all(vector[0] @ case["embedding"] > 0.999 for vector, case in zip(vectors, cases, strict=True))
    with pytest.raises(InvalidRequest, match="cannot generate"):
        generate(engine, make_start(make_job([101, 102])))
