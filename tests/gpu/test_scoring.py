"""Rerankers and MPNet through the GPU kernels, against the values that transformers gave in float32."""

import numpy as np
import pytest

from cleave import LLM
from tests.models.test_scoring import EXPECTED, QWEN
from tests.ops.maths import assert_near
from tests.scoring_checkpoints import DOCUMENTS, QUERY, TEXTS, scoring_checkpoint

FLAGS = {"device": "gpu", "max_num_batched_tokens": 512, "max_model_len": 512, "kv_cache_memory_bytes": 4 << 20}


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker", "mpnet-reranker", QWEN])
def test_a_reranker(name, tmp_path):
    with LLM(scoring_checkpoint(name, tmp_path), **FLAGS) as llm:
        results = llm.score(QUERY, DOCUMENTS, use_activation=False)
        assert llm.score(QUERY, DOCUMENTS[1], use_activation=False) == results[1:2]
    logits = [case["logits"][0] for case in EXPECTED[name]["pairs"]]
    assert [each.score for each in results] == pytest.approx(logits, abs=0.03)


def test_mpnet_embeds(tmp_path):
    with LLM(scoring_checkpoint("mpnet-embedder", tmp_path), **FLAGS) as llm:
        assert_near(np.array([each.embedding for each in llm.embed(TEXTS)]), np.array(EXPECTED["mpnet-embedder"]), 0.02)
