"""One `cleave serve` embeds, reranks and answers for unmodified LangChain, Cohere and Jina clients."""

import json
from pathlib import Path

import pytest

from tests.cluster.launch import Cluster
from tests.gateway.test_scoring import LONG_SCORE, SCORES
from tests.scoring_checkpoints import DOCUMENTS, LONG, MARCO, QUERY

pytestmark = pytest.mark.clients
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def three():
    with Cluster("--model", "sentence-transformers/all-MiniLM-L6-v2", "--model", MARCO) as cluster:
        yield cluster


def test_langchain_embeds_reranks_and_answers(three, install, run):
    python = install("langchain-openai==1.8.11", "langchain-cohere==0.6.0", "numpy") / "python"
    example = HERE.parents[1] / "examples" / "langchain_rag.py"
    found, best, answer = run(python, example, CLEAVE_URL=three.url).split("\n", 2)
    assert found.count("Gull Island") == 3
    assert best.endswith("built in 1874.")
    assert "1874" in answer


def test_coheres_and_jinas_clients_get_the_scores_of_sentence_transformers(three, install, run):
    python = install("cohere==5.21.1", "llama-index-postprocessor-jinaai-rerank==0.6.0") / "python"
    short, long = json.loads(run(python, HERE / "rerankers.py", three.url, MARCO, QUERY, *DOCUMENTS, LONG))
    assert (short, long) == ([[1, SCORES[1]]] * 4, [[0, LONG_SCORE]] * 2)
