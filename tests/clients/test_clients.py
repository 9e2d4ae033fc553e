"""Other people's clients work unmodified."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.launch import Cluster
from tests.gateway.wire import FRANCE, PARIS, PARIS_LOGPROBS

pytestmark = pytest.mark.clients


def test_an_agent_calls_a_tool_and_then_answers(cluster, install, run):
    python = install("openai-agents==0.28.0") / "python"
    runs = json.loads(run(python, Path(__file__).with_name("agent.py"), cluster.url, cluster.model))
    assert len(runs) == 4
    for each in runs:
        assert each["steps"] == ["tool_call_item", "tool_call_output_item", "message_output_item"]
        assert each["answer"] in ("snowing", "sunny")


def test_lm_eval_scores_a_task_as_transformers_would(cluster, install, run, tmp_path):
    rows = [
        {"question": FRANCE, "choices": ["Paris", "cheese"], "answer": 0},
        {"question": "The opposite of hot is", "choices": ["seven", "cold"], "answer": 1},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 4, "temperature": 0},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "question", **data, **task}))

    model = f"model={cluster.model},base_url={cluster.url}/v1/completions,tokenizer_backend=remote,max_retries=1"
    run(
        install("lm-eval[api]==0.4.13") / "lm_eval",
        *("--model", "local-completions", "--model_args", model, "--batch_size", 2),
        *("--include_path", tmp_path, "--tasks", "choose,write", "--output_path", "out", "--log_samples"),
    )

    def samples(task):
        (file,) = (tmp_path / "out").rglob(f"samples_{task}_*.jsonl")
        return [json.loads(line) for line in file.read_text().splitlines()]

    assert [sample["acc"] for sample in samples("choose")] == [1, 1]
    logprob, greedy = samples("choose")[0]["filtered_resps"][0]
    assert (float(logprob), str(greedy)) == (pytest.approx(PARIS_LOGPROBS[0], abs=0.05), "True")
    assert samples("write")[0]["filtered_resps"] == [" Paris"]


def test_guidellm_completes_its_requests_and_counts_their_tokens(cluster, smol, install, run, tmp_path):
    run(
        install("guidellm==0.8.1", "torch==2.13.0") / "guidellm",
        *("run", "--backend", f"kind=openai_http,target={cluster.url}", "--profile", "kind=concurrent,streams=2"),
        *(
            "--constraint",
            "kind=max_requests,count=4",
            "--data",
            "kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        ),
        *("--tokenizer", f"kind=huggingface_auto,model={smol}"),
    )
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4
    assert all(request["time_to_first_token_ms"] > 0 for request in benchmark["requests"]["successful"])


def test_schemathesis_finds_no_server_error_and_no_reply_unlike_the_document(install, run):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    schemathesis = install("schemathesis==4.32.5") / "schemathesis"
    # The short context keeps requests without `max_tokens` short.
    with Cluster("--max-model-len", 48) as cluster:
        report = run(
            schemathesis,
            *("run", f"{cluster.url}/openapi.json", "--checks", checks, "--seed", 1, "--max-examples", 40),
            *("--phases", "coverage,fuzzing", "--request-timeout", 300, "--suppress-health-check", "all"),
        )
        print(report)
        assert f"Tested: {len(cluster.http.get('/openapi.json').json()['paths'])}" in report
        assert "Traceback" not in cluster.log


def test_grpcurl_lists_and_calls_the_api(cluster, run, tmp_path):
    if not (grpcurl := shutil.which("grpcurl")):
        if not (conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
            pytest.skip("needs grpcurl, or conda to install it")
        run(
            conda, "create", "-q", "-y", "-p", tmp_path / "tools", "--override-channels", "-c", "conda-forge", "grpcurl"
        )
        grpcurl = tmp_path / "tools" / "bin" / "grpcurl"

    assert "cleave.v1.Inference.Generate" in run(
        grpcurl, "-plaintext", cluster.grpc_address, "list", "cleave.v1.Inference"
    )
    request = json.dumps({"prompts": [{"text": FRANCE}], "sampling": {"max_tokens": 4, "temperature": 0}})
    output = run(grpcurl, "-plaintext", "-d", request, cluster.grpc_address, "cleave.v1.Inference/Generate")
    responses = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(delta.get("text", "") for response in responses for delta in response["deltas"]) == PARIS


EMBED_WITH_LANGCHAIN = """
import json, os, pathlib, sys, openai
from langchain_openai import OpenAIEmbeddings
os.environ["TIKTOKEN_CACHE_DIR"] = str(next(pathlib.Path(sys.prefix).rglob("_static/tiktoken_cache")))
def embed(text, **options):
    try:
        return OpenAIEmbeddings(base_url=sys.argv[1], model=sys.argv[2], api_key="none", **options).embed_query(text)
    except openai.BadRequestError as error:
        return error.message
print(json.dumps([[embed(text), embed(text, check_embedding_ctx_length=False)] for text in sys.argv[3:]]))
"""


def test_langchain_is_told_its_flag_and_then_gets_the_right_vectors(install, run):
    python = install("langchain-openai==1.8.11", "llama-index-core") / "python"  # the second ships cl100k_base
    expected = json.loads((Path(__file__).parents[1] / "reference/minilm.json").read_text())
    with Cluster(model=expected["model"]) as cluster:
        # No gateway has seen these ids, but they stand between CLS and SEP.
        cases = expected["cases"]
        framed = cluster.client.embeddings.create(model=cluster.model, input=[case["prompt"] for case in cases]).data
        assert all(np.dot(item.embedding, case["embedding"]) > 0.999 for item, case in zip(framed, cases, strict=True))

        texts = ["hello", "hello world", "What is the capital of France?"]
        results = json.loads(run(python, "-c", EMBED_WITH_LANGCHAIN, f"{cluster.url}/v1", cluster.model, *texts))
        for text, (refusal, vector) in zip(texts, results, strict=True):
            assert "check_embedding_ctx_length=False" in refusal
            ids = cluster.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
            bare = cluster.client.embeddings.create(model=cluster.model, input=[ids])
            assert bare.usage.prompt_tokens == len(ids)
            assert vector == cluster.client.embeddings.create(model=cluster.model, input=text).data[0].embedding
