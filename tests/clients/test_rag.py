"""One `cleave serve` embeds, reranks and answers for an unmodified LangChain program."""

from pathlib import Path

import pytest

from tests.cluster.launch import Cluster
from tests.scoring_checkpoints import MARCO

pytestmark = pytest.mark.clients


def test_langchain_embeds_reranks_and_answers(install, run):
    python = install("langchain-openai==1.8.11", "langchain-cohere==0.6.0") / "python"
    example = Path(__file__).parents[2] / "examples" / "langchain_rag.py"
    with Cluster("--model", "sentence-transformers/all-MiniLM-L6-v2", "--model", MARCO) as cluster:
        found, best, answer = run(python, example, CLEAVE_URL=cluster.url).split("\n", 2)
    assert found.count("Gull Island") == 3
    assert best.endswith("since 1998.")
    assert "Marta Okafor" in answer
