"""Web pages and host names, and the line in the log, on the default server."""

import json

import pytest
from starlette.datastructures import Headers

from cleave.errors import Forbidden
from cleave.gateway.http.sites import Sites
from cleave.settings import Settings
from tests.gateway.wire import FRANCE, refusal

BODY = json.dumps({"prompt": FRANCE, "max_tokens": 2})


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": "https://other.example", "content-type": "text/plain"}, "--allowed-origins"),
        ({"origin": "null"}, "--allowed-origins"),
        ({"origin": "http://127.0.0.1:1"}, "--allowed-origins"),
        ({"host": "other.example:8000", "origin": "http://other.example:8000"}, "--allowed-hosts"),
        ({"host": "localhost.other.example"}, "--allowed-hosts"),
        ({"host": "127.0.0.1.other.example"}, "--allowed-hosts"),
    ],
)
def test_another_site_s_page_is_refused(cluster, headers, flag):
    for response in (
        cluster.http.post("/v1/completions", content=BODY, headers=headers),
        cluster.http.get("/internal/overview", headers=headers),
    ):
        assert flag in refusal(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers
        cluster.wait_for(f"403 forbidden request_id={response.headers['x-request-id']}", 30)


def test_curl_and_the_server_s_own_page_are_served(cluster):
    for headers in (
        {},
        {"content-type": "application/x-www-form-urlencoded"},
        {"origin": cluster.url},
        {"host": "LocalHost:9", "origin": "http://localhost:9"},
        {"host": "[::1]:8000"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
    ):
        assert cluster.http.post("/tokenize", content=BODY, headers=headers).status_code == 200


def test_beyond_loopback_any_name_is_served_until_some_are_listed():
    def served(host, **settings):
        try:
            Sites(Settings(**settings), loopback=False).check(Headers({"host": host}))
        except Forbidden:
            return False
        return True

    assert served("x-cleave-gateway.default.svc:8000")
    listed = [served(host, allowed_hosts=("*.example",)) for host in ("a.example:80", "10.0.0.7:8000", "example.org")]
    assert listed == [True, True, False]


def test_a_request_gets_one_line_and_its_id_stays_text(cluster):
    given = b'a "b" status=500 \xe9\t%s ' + b"x" * 5000
    response = cluster.http.post("/v1/completions", content=BODY, headers={"x-request-id": given})
    kept = response.headers["x-request-id"]
    assert kept == 'a "b" status=500 %E9%09%s '.ljust(200, "x")
    own = response.json()["id"][-32:]
    line = cluster.wait_for(f".*call_id={own}.*\n", 30)[0]
    assert f"POST /v1/completions 200 ok request_id={json.dumps(kept)}" in line and cluster.log.count(own) == 1
    assert f"caller=anonymous model={cluster.model} workers=" in line and cluster.members("decode")[0]["id"] in line
    assert all(f" {stage}=" in line for stage in ("upload", "prepare", "queue", "prefill", "decode", "total"))


def test_probes_and_polls_get_no_line_and_a_path_cannot_forge_one(cluster):
    for path in "/health", "/live", "/metrics", "/internal/overview", "/a%0Ab":
        cluster.http.get(path, headers={"x-request-id": "polled"})
    cluster.wait_for(r'GET "/a\\nb" 404 unknown_url request_id=polled', 30)
    assert cluster.log.count("request_id=polled") == 1
