"""Adapters on a cluster with three models, two gateways and two members of each of the first model's roles."""

import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest

from cleave.settings import WORKERS
from tests.adapters.folders import cases, write_adapter, write_base
from tests.chaos.site import SECRET, Site
from tests.cluster.launch import CLEAVE, ClusterApi, Process, free_port, until
from tests.models.agreement import TOLERANCE

KEYS = ("--api-key", "user", "--admin-api-key", "admin")
PROMPT = list(range(5, 198))  # twelve blocks, and the token that decode runs itself
for_base = partial(write_adapter, base_model_name_or_path="base")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def site(folder, cache_dir):
    """`other` is a model that is an adapter."""
    base, other = write_base("default", folder / "base"), write_base("tied-head", folder / "other-base")
    given = [f"{case}={for_base(case, folder / case)}" for case in ("all-linear", "rslora")]
    twice = dict.fromkeys(("prefill", "decode", "preprocessors", "postprocessors"), 2)
    models = [
        {"model": str(base), "served-model-name": "base", "lora-modules": given, **twice},
        {"model": str(write_adapter("tied-head", folder / "other", other)), "served-model-name": "other", "prefill": 0},
        {"model": str(write_base("bert", folder / "bert")), "served-model-name": "bert"},
    ]
    (folder / "cluster.yaml").write_text(json.dumps({"models": models}))
    flags = ("--cache-dir", cache_dir, "--local-prefill-tokens", 0, "--max-loras", 3, "--max-attempts", 6, *KEYS)
    with Site("--model", "other", "--model", "bert", "--config", folder / "cluster.yaml", *flags, model="base") as site:
        yield site


@contextlib.contextmanager
def another_gateway(site):
    port, api = free_port(), ClusterApi()
    command = [*CLEAVE, "gateway", "--redis-url", site.redis.url, "--port", port, "--grpc-port", 0, *KEYS]
    with Process(command, SECRET):
        api.connect(f"http://127.0.0.1:{port}", "user")
        until(api.healthy)
        yield api


@pytest.fixture(scope="module")
def second(site):
    with another_gateway(site) as api:
        yield api


def change(api, verb, name, key="admin", **fields):
    body = {"lora_name": name} | {field: str(value) for field, value in fields.items() if field == "lora_path"}
    return api.http.post(f"/v1/{verb}_lora_adapter", json=fields | body, headers={"Authorization": f"Bearer {key}"})


def complete(api, model, prompt=PROMPT, **fields):
    body = {"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return api.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)


def streamed(api, model, then=lambda: None, **fields):
    """Each token with its logprob. `then` is called after the first."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": 280, "ignore_eos": True, "seed": 1, "logprobs": 0}
    body |= {"stream": True, "return_token_ids": True} | fields
    tokens = []
    with api.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and (choice := json.loads(line[6:])["choices"][0]).get(
                "completion_token_ids"
            ):
                if not tokens:
                    then()
                tokens += zip(choice["completion_token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    assert len(tokens) == body["max_tokens"]
    return tokens


def assert_is(api, model, case):
    expected = cases()[case]["replies"][1]
    reply = complete(api, model, expected["prompt"]).raise_for_status().json()
    assert (reply["model"], reply["choices"][0]["completion_token_ids"]) == (model, expected["tokens"])
    np.testing.assert_allclose(reply["choices"][0]["logprobs"]["token_logprobs"], expected["logprobs"], atol=TOLERANCE)


def parents(api):
    return {model.id: model.parent for model in api.client.models.list()}


def test_each_name_gets_its_own_adapter_at_every_gateway(site, second):
    for api in (site.cluster, second):
        assert parents(api) == {"base": None, "other": None, "bert": None, "all-linear": "base", "rslora": "base"}
        for model, case in {"all-linear": "all-linear", "rslora": "rslora", "other": "tied-head"}.items():
            assert_is(api, model, case)
        assert api.client.models.retrieve("rslora").parent == "base"
        assert api.http.get("/health", params={"model": "rslora"}).status_code == 200
        assert api.http.post("/tokenize", json={"model": "rslora", "prompt": "Hi"}).status_code == 200


def test_cached_blocks_and_placement_go_by_the_adapter_s_content(site, folder):
    """One prompt, which runs on both decode workers at once. Each model is then placed where its own blocks are."""
    api, models = site.cluster, ["base", "all-linear", "rslora"]

    def cached(model, **fields):
        usage = complete(api, model, cache_salt="own", **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def received():
        api.wait_idle()
        return sum(member["blocks_received"] for member in api.members("decode"))

    change(api, "load", "twin", lora_path=shutil.copytree(folder / "rslora", folder / "twin")).raise_for_status()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(partial(cached, max_tokens=280), models)) == [0, 0, 0]
    transferred = received()
    assert [cached(model) for model in ("twin", *models)] == [192] * 4
    assert received() == transferred >= 3 * 12
    change(api, "load", "twin", lora_path=write_adapter("default", folder / "twin"), load_inplace=True)
    assert cached("twin") == 0
    change(api, "unload", "twin").raise_for_status()


def test_a_change_at_one_gateway_holds_at_once_at_the_other(site, second, folder):
    first, path = site.cluster, for_base("patterns", folder / "patterns")
    assert change(first, "load", "new", lora_path=path).text == "Success: LoRA adapter 'new' added successfully."
    assert_is(second, "new", "patterns")
    change(second, "load", "new", lora_path=write_adapter("one-layer", path), load_inplace=True).raise_for_status()
    assert_is(first, "new", "one-layer")
    assert len({complete(first, model).json()["system_fingerprint"] for model in ("base", "rslora", "new")}) == 3
    whole = streamed(first, "new")
    assert streamed(first, "new", lambda: change(second, "unload", "new").raise_for_status()) == whole
    assert [complete(api, "new").status_code for api in (first, second)] == [404, 404]
    assert "lists its adapters" in complete(first, "new").text
    change(first, "unload", "rslora").raise_for_status()
    assert "rslora" not in parents(second)
    change(first, "load", "rslora", lora_path=folder / "rslora").raise_for_status()


def test_an_adapter_goes_to_the_model_that_it_names_or_else_to_the_one_that_it_fits(site, folder):
    api, path = site.cluster, write_adapter("tied-head", folder / "for-other", folder / "other-base")
    assert "fits base and other" in change(api, "load", "new", lora_path=write_adapter("default", folder / "any")).text
    change(api, "load", "new", lora_path=path, base_model_name="other").raise_for_status()
    assert_is(api, "new", "tied-head")
    change(api, "unload", "new").raise_for_status()
    change(api, "load", "new", lora_path=write_adapter("bert", folder / "for-bert")).raise_for_status()
    body = {"model": "new", "input": cases()["bert"]["prompt"], "normalize": False}
    reply = api.http.post("/v1/embeddings", json=body).raise_for_status().json()
    np.testing.assert_allclose(reply["data"][0]["embedding"], cases()["bert"]["cls"], atol=1e-3)
    assert (reply["model"], parents(api)["new"]) == ("new", "bert")
    change(api, "unload", "new").raise_for_status()


def test_a_change_that_is_refused_says_why_and_changes_nothing(site, folder):
    before, good, attempt = parents(site.cluster), folder / "rslora", partial(change, site.cluster)
    dora, alien = write_adapter("default", folder / "dora", use_dora=True), write_adapter("bert", folder / "alien")
    for response, status, message in (
        (attempt("load", "a", "user", lora_path=good), 403, "--admin-api-key"),
        (attempt("unload", "rslora", "user"), 403, "--admin-api-key"),
        (attempt("load", "a", "wrong", lora_path=good), 401, "not valid"),
        (attempt("load", "a"), 400, "lora_path"),
        (attempt("load", " ", lora_path=good), 400, "lora_name"),
        (attempt("load", "base", lora_path=good), 400, "the name of a model"),
        (attempt("load", "null", lora_path=good), 400, "stands for the default model"),
        (attempt("load", "rslora", lora_path=good), 400, "load_inplace"),
        (attempt("load", "a", lora_path=folder / "nowhere"), 400, "is not a folder"),
        (attempt("load", "a", lora_path=dora), 400, "use_dora"),
        (attempt("load", "rslora", lora_path=alien, load_inplace=True), 400, "not a linear layer"),
        (attempt("load", "a", lora_path=good, base_model_name="gone"), 404, "gone"),
        (attempt("unload", "a"), 404, "does not exist"),
        (attempt("unload", "other"), 404, "does not exist"),
    ):
        assert response.status_code == status and message in response.json()["error"]["message"], response.text
    assert parents(site.cluster) == before
    assert_is(site.cluster, "rslora", "rslora")


def test_a_reply_has_the_same_bits_alone_in_a_mixed_batch_and_after_kills(site, second, folder):
    """The loaded adapters' folders are gone by the time that the workers restart, and there are more than slots."""
    api, loaded = site.cluster, {"plain": "default", "patterns": "patterns"}
    for name, case in loaded.items():
        change(api, "load", name, lora_path=for_base(case, folder / "passing")).raise_for_status()
        shutil.rmtree(folder / "passing")
    models = ["base", "all-linear", "rslora", *loaded]
    alone = [streamed(api, model, cache_salt="alone") for model in models]
    assert len(set(map(tuple, alone))) == len(models)
    doomed = [member for member in api.members() if member.get("model") == "base" and member["role"] in WORKERS]

    def kill():
        with contextlib.suppress(IndexError):
            while True:
                os.kill(doomed.pop()["pid"], signal.SIGKILL)

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(partial(streamed, second, cache_salt="mixed"), models * 2)) == alone * 2
        resumes = api.log.count("Placing ")
        assert list(pool.map(partial(streamed, api, then=kill), models * 2)) == alone * 2
    assert api.log.count("Placing ") > resumes
    site.wait_whole()
    api.wait_idle()
    for name in loaded:
        change(api, "unload", name).raise_for_status()


def test_changes_outlast_redis_and_every_gateway(site, folder):
    api = site.cluster
    change(api, "load", "kept", lora_path=for_base("default", folder / "kept")).raise_for_status()
    change(api, "unload", "all-linear").raise_for_status()
    expected = parents(api)
    site.restart_redis()
    assert_is(api, "kept", "default")
    until(lambda: site.redis.client.exists(site.redis.key("adapters:changes")))
    site.signal("gateway")

    def back():
        with contextlib.suppress(httpx.TransportError):
            return all(api.http.get("/health", params={"model": name}).is_success for name in ("base", "other", "bert"))

    until(back)
    assert parents(api) == expected and "all-linear" not in expected
    assert_is(api, "kept", "default")
