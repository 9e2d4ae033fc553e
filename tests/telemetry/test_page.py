"""The gateway's page in a real browser, on `cleave serve`."""

import json

import httpx
import pytest

from tests.cluster.launch import Cluster, free_port
from tests.telemetry.browser import Browser
from tests.telemetry.rig import KEY, thinking_checkpoint

pytestmark = pytest.mark.clients

MARKUP = "<img src=x onerror=window.ran=1><b>bold</b>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    port = free_port()
    flags = ("--api-key", KEY, "--served-model-name", MARKUP, "--metrics-port", port)
    with Cluster(*flags, model=thinking_checkpoint(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.metrics_port = port
        yield cluster


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as running:
        yield running


@pytest.fixture
def page(served, browser):
    """Opened afresh and unlocked. Afterwards it must have raised nothing and asked no other host for anything."""
    browser.call("Page.navigate", url=served.url)
    browser.wait_for("#login")
    browser.type("#key", KEY, enter=True)
    browser.wait_for("#status", "Ready")
    yield browser
    browser.click("#forget")
    assert not browser.heard("Runtime.exceptionThrown")
    assert {each["entry"]["source"] for each in browser.heard("Log.entryAdded")} <= {"network", "recommendation"}
    for each in browser.heard("Network.requestWillBeSent"):
        assert each["request"]["url"].startswith((f"{served.url}/", "data:")) and KEY not in each["request"]["url"]


def add_to_requests(page, **fields):
    """Random weights write nothing in particular, unless their request makes them."""
    page.evaluate(f"""{{
        const send = fetch;
        window.fetch = (path, o) =>
            send(path, o.body ? {{...o, body: JSON.stringify({{...JSON.parse(o.body), ...{json.dumps(fields)}}})}} : o);
    }}""")


def test_serve_gives_the_metrics_port_to_its_gateway(served):
    assert 'cleave_draining{role="gateway"} 0' in httpx.get(f"http://127.0.0.1:{served.metrics_port}/metrics").text


def test_a_wrong_key_is_told_so_and_sees_nothing(page):
    page.click("#forget")
    page.type("#key", "wrong 钥匙", enter=True)
    page.wait_for("#refusal", "not valid")
    assert not page.texts("main")
    assert page.evaluate("sessionStorage.length") == 0


def test_members_show_their_load_as_it_changes(served, page):
    assert sorted(page.texts(".member code")) == sorted(member["id"] for member in served.members())
    page.wait_for(".decode .member", "KV 0% held")
    add_to_requests(page, ignore_eos=True, n=16, logit_bias={"0": 100})  # a token without text
    page.type("#question", "Go on", enter=True)
    page.wait_for(".decode .load", "16 of 64 slots")
    assert "KV 0% held" not in page.texts(".decode .member")[0]
    page.click("#stop")
    page.wait_for(".turn .note", "Stopped")
    page.wait_for(".decode .load", "0 of 64 slots")
    page.wait_for(".request", "cancelled")


def test_a_chat_keeps_its_budget_and_its_text_and_gets_a_timeline_and_plots(page):
    add_to_requests(page, guided_choice=[MARKUP], temperature=0)
    page.type("#budget", "5")
    page.type("#question", MARKUP, enter=True)
    page.wait_for(".turn summary", "Reasoned for 5 tokens")
    assert page.texts(".turn.user") == page.texts("#model") == [MARKUP]
    assert [text.strip() for text in page.texts(".answer")] == [MARKUP]
    assert page.evaluate("[document.querySelectorAll('img, b').length, window.ran ?? 0]") == [0, 0]

    page.wait_for("#timeline", "reasoning cut by its budget")
    assert page.texts(".step .key") == ["prepare", "queue", "prefill", "transfer", "relay", "decode"]
    for plot in ("#ttft", "#itl"):
        page.wait_for(f"{plot} output", "s")
        assert page.evaluate(f"document.querySelector('{plot} .median.dots').getAttribute('d')").startswith("M")


def test_a_refused_chat_shows_why_and_an_older_request_can_be_chosen(served, page):
    older = served.http.post("/v1/embeddings", json={"input": "Hello"}).headers["x-request-id"]
    page.type("#question", "zq " * 9000, enter=True)
    page.wait_for(".turn .error", "8192")
    page.wait_for(".request .error", "context length exceeded")
    page.click(f".request[value='{older}']")
    assert page.texts("#timeline code") == [older]


def test_the_cache_shows_what_was_computed_moved_and_found(served, page):
    prompt = {"prompt": list(range(100, 421)), "max_tokens": 1}
    for _ in range(2):
        served.http.post("/v1/completions", json=prompt).raise_for_status()
    served.wait_idle()
    found = sum(member.get("hit_tokens", {}).get("pool", 0) for member in served.members())
    assert found >= 320
    page.wait_for(".hit_tokens .tally", f"its own pool{found:,} tokens")
    page.wait_for(".fetched_bytes .tally", "prefill")
    page.wait_for(".computed_tokens .tally", "in no cache")


def test_the_chat_goes_to_the_model_that_is_chosen(browser, tmp_path):
    one, other = (thinking_checkpoint(tmp_path / name) for name in ("one", "other"))
    with Cluster("--model", other, "--prefill", 0, model=one) as cluster:
        browser.call("Page.navigate", url=cluster.url)
        browser.wait_for("#status", "Ready")
        names = [model.id for model in cluster.client.models.list()]
        assert browser.texts("#model span") == names and len(names) == 2
        browser.evaluate("document.querySelector('#asked').selectedIndex = 1")
        browser.type("#limit", "3")
        browser.type("#question", "Hello", enter=True)
        browser.wait_for("#timeline code")
        assert [each["model"] for each in cluster.http.get("/internal/overview").json()["requests"]] == names[1:]
        browser.call("Page.navigate", url="about:blank")
