"""Run by test_rag.py, in the clients' environment. Prints the index and the score of what each client ranks first."""

import json
import sys

import cohere
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.postprocessor.jinaai_rerank import JinaRerank

url, model, query, *documents, long = sys.argv[1:]


def by_cohere(kind, texts, **options):
    (best,) = (
        kind(api_key="none", base_url=url).rerank(model=model, query=query, documents=texts, top_n=1, **options).results
    )
    assert not options.get("return_documents") or best.document.text == documents[best.index]
    return best.index, best.relevance_score


def by_jina(version, texts):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
    (best,) = JinaRerank(1, model, f"{url}/{version}", "none").postprocess_nodes(nodes, query_str=query)
    return texts.index(best.text), best.score


short = [
    by_cohere(cohere.Client, documents),
    by_cohere(cohere.Client, [{"text": text} for text in documents], return_documents=True),
    by_cohere(cohere.ClientV2, documents),
    by_jina("v1", documents),
]
print(json.dumps([short, [by_cohere(cohere.ClientV2, [long]), by_jina("v2", [long])]]))
