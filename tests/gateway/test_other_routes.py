"""Embeddings, pooling, the tokenizer's routes, and what the server says of itself."""

import json

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer

from tests.gateway.wire import FRANCE, FRANCE_IDS, HELLO, event_data, refusal


def test_base64_and_float_embeddings_are_the_same_unit_vectors(cluster):
    create = cluster.client.embeddings.create
    packed = create(model=cluster.model, input=[FRANCE, "Hi"])
    plain = create(model=cluster.model, input=FRANCE_IDS, encoding_format="float")
    assert [item.index for item in packed.data] == [0, 1]
    assert packed.data[0].embedding == plain.data[0].embedding != packed.data[1].embedding
    assert len(plain.data[0].embedding) == 576
    assert np.linalg.norm(plain.data[0].embedding) == pytest.approx(1, abs=1e-5)
    assert (packed.usage.prompt_tokens, packed.usage.total_tokens) == (6, 6)

    head = np.array(plain.data[0].embedding[:8])
    short = create(model=cluster.model, input=FRANCE, dimensions=8).data[0].embedding
    assert short == pytest.approx(head / np.linalg.norm(head), abs=1e-5)


def test_pooling_methods_reduce_the_per_token_states(cluster):
    def pool(**fields):
        reply = cluster.http.post("/pooling", json={"input": FRANCE, "normalize": False, **fields}).json()
        return np.array(reply["data"][0]["data"])

    states = pool(task="token_embed")
    assert states.shape == (5, 576)
    for method, expected in {"mean": states.mean(0), "max": states.max(0), "cls": states[0], None: states[-1]}.items():
        assert pool(pooling_type=method) == pytest.approx(expected, abs=1e-4)


def test_tokenize_and_detokenize_agree_with_the_tokenizer(cluster, smol):
    text = "Grüße, 世界!"
    expected = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text)
    assert cluster.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json() == {
        "count": len(expected.ids),
        "max_model_len": 8192,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert cluster.http.post("/detokenize", json={"tokens": expected.ids}).json() == {"prompt": text}


def test_tokenize_counts_a_chat_as_generation_does(cluster):
    reply = cluster.client.chat.completions.create(model=cluster.model, messages=HELLO, max_tokens=1)
    assert cluster.http.post("/tokenize", json={"messages": HELLO}).json()["count"] == reply.usage.prompt_tokens


def test_tokenizer_info_repeats_the_model_s_files(cluster, smol):
    info, config = cluster.http.get("/tokenizer_info").json(), json.loads((smol / "tokenizer_config.json").read_text())
    for name in "tokenizer_class", "chat_template", "bos_token", "eos_token":
        assert info[name] == config[name]


def test_the_model_is_listed_and_found_by_a_name_with_a_slash(cluster):
    (listed,) = cluster.client.models.list()
    assert (listed.id, listed.object, listed.max_model_len) == (cluster.model, "model", 8192)
    assert cluster.client.models.retrieve(cluster.model) == listed


def test_the_cluster_lists_five_live_processes(cluster):
    members = {member["role"]: member for member in cluster.members()}
    assert set(members) == {"gateway", "preprocessor", "postprocessor", "prefill", "decode"}
    assert {member["pid"] for member in members.values()} <= {
        c.pid for c in psutil.Process(cluster.process.pid).children()
    }
    assert {member["state"] for member in members.values()} == {"ready"}
    assert {"blocks_held", "blocks_cached", "blocks_total", "blocks_sent"} <= set(members["prefill"])
    assert "blocks_received" in members["decode"] and "blocks_total" not in members["gateway"]


def test_the_openapi_document_describes_routes_that_exist(cluster):
    document = cluster.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert {"/v1/chat/completions", "/v1/messages", "/v1/models/{model}", "/health"} <= document["paths"].keys()
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        response = cluster.http.request(method, path.format(model=cluster.model), json={})
        assert response.status_code == (403 if path.endswith("_lora_adapter") else 400 if method == "post" else 200)
        schema = operation["responses"][str(response.status_code)]["content"]["application/json"]["schema"]
        if "$ref" in schema:
            assert set(schemas[schema["$ref"].rpartition("/")[2]]["required"]) == set(response.json())


@pytest.mark.parametrize("ids", [[[15339]], [[15339, 1917]], [[15339, 1917], [100257]], [100257]], ids=str)
def test_openais_token_ids_are_refused_with_langchains_flag(cluster, ids):
    """In cl100k_base they are "hello", " world" and the end of a text."""
    error = refusal(cluster.http.post("/v1/embeddings", json={"input": ids, "encoding_format": "base64"}))
    assert error["param"] == "input" and "check_embedding_ctx_length=False" in error["message"]


def test_ids_from_tokenize_and_ids_that_are_vouched_for_are_embedded(cluster):
    def vectors(given, **fields):
        return cluster.client.embeddings.create(model=cluster.model, input=given, extra_body=fields).data

    texts = ["Ids of", "our own"]
    ids = [cluster.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in texts]
    assert vectors(ids) == vectors(texts)
    assert vectors([FRANCE_IDS[:3]], add_special_tokens=False) == vectors("The capital of")


def test_replies_and_chunks_carry_one_system_fingerprint(cluster):
    seen = [cluster.http.post(path, json={"input": "a"}).json() for path in ("/v1/embeddings", "/pooling")]
    for path, body in ("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": HELLO}):
        body |= {"max_tokens": 2, "stream_options": {"include_usage": True}}
        seen.append(cluster.http.post(path, json=body).json())
        seen += event_data(cluster.http.post(path, json=body | {"stream": True}).content)[:-1]
    (fingerprint,) = {reply["system_fingerprint"] for reply in seen}
    assert fingerprint
