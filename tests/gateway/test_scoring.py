"""Reranking, scoring and classifying through a cluster, on real weights."""

import json
from pathlib import Path

import grpc
import pytest

from cleave.v1.inference_pb2 import Prompt, Request, Scoring
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.launch import SMOL, Cluster
from tests.scoring_checkpoints import DOCUMENTS, LONG, MARCO, QUERY

EXPECTED = json.loads((Path(__file__).parents[1] / "reference" / "scoring.json").read_text())[MARCO]
*SCORES, LONG_SCORE = (pytest.approx(score, abs=1e-4) for score in EXPECTED["cross_encoder"])
PAIR = {"text_1": "a", "text_2": "b"}
TOKENS = sum(len(case["prompt"]) for case in EXPECTED["pairs"])


@pytest.fixture(scope="module")
def reranker():
    with Cluster(model=MARCO) as running:
        yield running


def post(cluster, path, **body):
    return cluster.http.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(reranker, path):
    reply = post(reranker, path, model=MARCO, query=QUERY, documents=[{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], top_n=2)
    assert reply["results"] == [
        {"index": index, "relevance_score": SCORES[index], "document": {"text": DOCUMENTS[index]}} for index in (1, 0)
    ]
    assert (reply["model"], reply["usage"]["total_tokens"]) == (MARCO, TOKENS)


def test_a_long_document_is_cut_when_asked_and_in_coheres_second_version(reranker):
    body = {"query": QUERY, "documents": LONG, "return_documents": False}
    cut = [{"index": 0, "relevance_score": LONG_SCORE}]
    assert post(reranker, "/v2/rerank", **body)["results"] == cut
    assert post(reranker, "/v1/rerank", **body, truncate_prompt_tokens=-1)["results"] == cut


@pytest.mark.parametrize("path", ["/score", "/v1/score"])
@pytest.mark.parametrize(
    "body",
    [
        {"text_1": QUERY, "text_2": DOCUMENTS},
        {"queries": [QUERY] * len(DOCUMENTS), "documents": DOCUMENTS},
        {"data_1": [QUERY], "data_2": DOCUMENTS},
        {"queries": QUERY, "items": DOCUMENTS, "max_tokens_per_doc": 0, "max_tokens_per_query": 0},
    ],
)
def test_score_takes_each_of_vllms_spellings(reranker, path, body):
    data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(SCORES)]
    assert post(reranker, path, **body)["data"] == data


def test_classify_gives_a_label_and_its_outputs(reranker):
    cases = EXPECTED["pairs"][:2]
    first, second = post(reranker, "/classify", input=[case["prompt"] for case in cases])["data"]
    assert (second["index"], second["label"], second["num_classes"]) == (1, "LABEL_0", 1)
    with grpc.insecure_channel(reranker.grpc_address) as channel:
        reply = InferenceStub(channel).Classify(Request(prompts=[{"tokens": {"ids": cases[0]["prompt"]}}]))
    assert [(each.label, each.probs[:]) for each in reply.classifications] == [("LABEL_0", first["probs"])]


def test_grpc_scores(reranker):
    request = Request(prompts=[Prompt(text=text) for text in DOCUMENTS], scoring=Scoring(queries=[QUERY]))
    with grpc.insecure_channel(reranker.grpc_address) as channel:
        stub = InferenceStub(channel)
        assert stub.Score(request).scores[:] == SCORES
        for call, asked in (
            (stub.Embed, request),
            (stub.Classify, request),
            (stub.Score, Request(prompts=request.prompts)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call(asked)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "model", "is a reranker"),
        ("/v1/embeddings", {"input": "Hi"}, "model", "is a reranker"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "cannot be empty"),
        ("/v1/rerank", {"query": "", "documents": ["b"]}, "query", "cannot be empty"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG]}, "documents", "at index 1"),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"title": "c"}]}, "documents[1].text", "required"),
        ("/v1/rerank", {"query": "a", "documents": ["b"] * 2049}, "documents", "limit of 2048"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "greater than or equal to 0"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": -1}, "max_tokens_per_doc", "greater"),
        ("/v1/rerank", {"query": "a", "documents": "b", "max_tokens_per_query": 1}, "max_tokens_per_query", "not supp"),
        ("/v1/rerank", {"query": "a", "documents": "b", "truncation_side": "left"}, "truncation_side", "'right'"),
        ("/v1/score", PAIR | {"chat_template_kwargs": {"instruction": "c"}}, "instruction", "takes no `instruction`"),
        ("/v1/score", PAIR | {"chat_template_kwargs": {"tone": "c"}}, "chat_template_kwargs.tone", "not permitted"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "'float32'"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1", "`text_1` must be one text"),
        ("/v1/score", {"text_1": "a"}, "text_2", "cannot be empty"),
        ("/classify", {"input": []}, "input", "cannot be empty"),
    ],
)
def test_a_bad_request_names_its_field(reranker, path, body, param, message):
    response = reranker.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert message in error["message"]


def test_use_activation_is_an_embeddings_normalize(cluster):
    raw, same, unit = (
        post(cluster, "/v1/embeddings", input="a", **fields)["data"]
        for fields in ({"normalize": False}, {"use_activation": False}, {})
    )
    assert raw == same != unit


def test_a_chat_model_neither_reranks_nor_classifies(cluster):
    for path, body in (("/v1/rerank", {"query": "a", "documents": ["b"]}), ("/classify", {"input": "a"})):
        response = cluster.http.post(path, json=body)
        assert response.status_code == 400
        assert f"The model {SMOL} generates text: it cannot" in response.json()["error"]["message"]
