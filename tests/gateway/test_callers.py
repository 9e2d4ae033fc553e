"""What one caller can see of another, and what clients that stall can do to the rest."""

import contextlib
import json
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from urllib.parse import urlsplit

import grpc
import httpx
import psutil
import pytest

from cleave.v1 import inference_pb2 as api
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Cluster, Redis, until
from tests.gateway.test_service import SECRET, Gateway, bearer, write_identity

KEYS = ("--api-key", "sk-a", "sk-b", "--admin-api-key", "sk-root")
APP = "https://app.example"
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True, "logprobs": 20}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its own gateway has little room, and waits long."""
    model = tiny_checkpoint("llama", tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)
    flags = ("--max-connections", 32, "--max-body-bytes", "1MiB", "--max-body-memory-bytes", "20MiB")
    flags += ("--upload-timeout", 600, "--allowed-origins", json.dumps([APP]), "--prefill", 0)
    with Redis() as redis:
        joining = ("--redis-url", redis.url, "--cluster-secret", SECRET)
        with Cluster(*joining, *KEYS, *flags, model=model) as cluster:
            cluster.joining = joining
            yield cluster
            assert "Traceback" not in cluster.log and "sk-" not in cluster.log


@pytest.fixture(scope="module")
def hasty(site):
    flags = ("--upload-timeout", 1, "--send-timeout", 1, "--share-prefix-cache")
    with Gateway(*site.joining, *KEYS, *flags) as gateway:
        until(gateway.healthy)
        yield gateway
        assert "Traceback" not in gateway.log


def complete(endpoint, key, prompt="a", **more):
    body = {"prompt": prompt, "max_tokens": 1} | more
    response = httpx.post(f"{endpoint.url}/v1/completions", json=body, headers=bearer(key), timeout=30)
    assert response.status_code == 200, response.text
    return response


def cached(endpoint, key, prompt):
    return complete(endpoint, key, prompt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def connect(address, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", urlsplit(f"//{address.rpartition('/')[2]}").port))
    client.sendall(data)
    return client


def head(length, more=""):
    size = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer sk-a\r\n{more}{size}\r\n\r\n".encode()


def rest(client):
    """All that comes until the server closes the connection."""
    data = b""
    with client, contextlib.suppress(ConnectionError):
        while more := client.recv(65536):
            data += more
    return data


def test_keys_have_caches_of_their_own_over_both_apis_until_they_are_joined(site, hasty):
    prompt = list(range(10, 75))
    assert [cached(site, key, prompt) for key in ("sk-a", "sk-a", "sk-b")] == [0, 64, 0]
    request = api.Request(prompts=[api.Prompt(tokens=api.TokenIds(ids=prompt))], sampling=api.Sampling(max_tokens=1))
    with grpc.insecure_channel(site.grpc_address) as channel:
        for key, tokens in ("sk-a", 64), ("sk-root", 0):
            assert (
                list(InferenceStub(channel).Generate(request, metadata=bearer(key)))[-1].usage.cached_tokens == tokens
            )
    assert [cached(hasty, key, prompt) for key in ("sk-a", "sk-b")] == [0, 64]


def test_a_key_sees_its_own_requests_and_an_admin_all(site):
    a, b = (complete(site, key).headers["x-request-id"] for key in ("sk-a", "sk-b"))

    def seen(key):
        text = site.http.get("/internal/overview", headers=bearer(key)).text
        return a in text, b in text

    assert [seen(key) for key in ("sk-a", "sk-b", "sk-root")] == [(True, False), (False, True), (True, True)]
    subprocess.run([*CLEAVE, "status", "--url", site.url, "--admin-api-key", "sk-root"], check=True)


def test_an_allowed_origin_gets_cors_and_its_preflight_needs_no_key(site):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    allowed, other = (
        httpx.options(f"{site.url}/tokenize", headers=asking | {"origin": at}) for at in (APP, "http://x")
    )
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "authorization")
    refused = httpx.post(f"{site.url}/tokenize", headers={"origin": APP})
    assert refused.status_code == 401 and "x-request-id" in refused.headers["access-control-expose-headers"]
    assert allowed.headers["access-control-allow-origin"] == refused.headers["access-control-allow-origin"] == APP
    assert "access-control-allow-origin" not in other.headers
    assert site.http.get("/v1/models", headers={"origin": "http://x"}).status_code == 403


def test_stalled_uploads_hold_up_only_their_own_key_s_large_ones_and_those_then_go_on(site):
    padding = "x" * 1_000_000
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stalled:
        for _ in range(2):
            stalled.enter_context(connect(site.url, head(2**20) + padding.encode()))
        complete(site, "sk-a")
        complete(site, "sk-b", padding=padding)
        waiting = threads.submit(complete, site, "sk-a", padding=padding)
        with grpc.insecure_channel(site.grpc_address) as channel:
            small = api.Request(prompts=[api.Prompt(text="a")])
            assert InferenceStub(channel).Tokenize(small, metadata=bearer("sk-a"), timeout=30).prompts
        complete(site, "sk-b", padding=padding)
        assert not waiting.done()
        stalled.close()
        waiting.result()


def test_idle_and_stalled_connections_make_way_and_a_running_request_does_not(site):
    gateway = psutil.Process(site.members("gateway")[0]["pid"])
    files = gateway.num_fds()
    with site.http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 300, "logprobs": None}) as running:
        with contextlib.ExitStack() as flood:
            for data in (b"", b"POST /", head(99) + b"{") * 60:
                flood.enter_context(connect(site.url, data))
            assert httpx.get(f"{site.url}/health").status_code == 200
            complete(site, "sk-a")
            assert gateway.num_fds() <= files + 32
        assert running.read().endswith(b"data: [DONE]\n\n")


def test_one_key_cannot_fill_the_connections_with_requests(site):
    body = json.dumps(ENDLESS | {"stream": False}).encode()
    decode = psutil.Process(site.members("decode")[0]["pid"])
    with contextlib.ExitStack() as flood:
        decode.suspend()
        flood.callback(decode.resume)
        for _ in range(30):
            last = flood.enter_context(connect(site.url, head(len(body)) + body))
        (reply := HTTPResponse(last)).begin()
        assert (reply.status, b"--max-connections" in reply.read()) == (429, True)
        assert site.http.post("/tokenize", json={"prompt": "a"}, headers=bearer("sk-b")).status_code == 200


def test_whatever_stalls_is_closed(hasty):
    silent = [connect(hasty.url), connect(hasty.url, b"POST / HTTP/1.1\r\nA: b"), connect(hasty.grpc_address)]
    silent.append(connect(hasty.url, b"GET /live HTTP/1.1\r\n\r\nGET /li"))
    bodies = [connect(hasty.url, head(99) + b"{"), connect(hasty.url, head(None) + b"1\r\n{\r\n")]
    bodies.append(dripping := connect(hasty.url, head(9999)))
    dripping.settimeout(0.1)
    for _ in range(300):
        with contextlib.suppress(TimeoutError):
            dripping.sendall(b" ")
            if dripping.recv(1, socket.MSG_PEEK):
                break
    else:
        pytest.fail("A dripping body is waited for.")
    for client in bodies:
        assert rest(client).startswith(b"HTTP/1.1 408")
    for client in silent:
        rest(client)


def test_endless_headers_and_pipelines_are_cut_short(site):
    for data in b"GET /live HTTP/1.1\r\nA: " + b"a" * 70_000, b"GET /live HTTP/1.1\r\n\r\n" * 99:
        assert rest(connect(site.url, data)).startswith(b"HTTP/1.1 400")


def test_a_grpc_message_that_never_comes(hasty):
    over = threading.Event()
    with grpc.insecure_channel(hasty.grpc_address) as channel:
        embed = channel.stream_unary("/cleave.v1.Inference/Embed")
        calls = [embed.future(iter(over.wait, True), metadata=bearer("sk-a"), timeout=60) for _ in range(5)]
        try:
            assert all("--upload-timeout" in call.details() for call in calls)
        finally:
            over.set()


def test_clients_that_never_read_are_let_go(hasty):
    body = json.dumps(ENDLESS | {"n": 8}).encode()
    sampling = api.Sampling(max_tokens=8000, ignore_eos=True, n=8)
    request = api.Request(prompts=[api.Prompt(text="a")], sampling=sampling, reporting=api.Reporting(logprobs=20))
    with (
        connect(hasty.url, head(len(body), "X-Request-Id: deaf\r\n") + body),
        grpc.insecure_channel(hasty.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        call = InferenceStub(channel).Generate(request, metadata=[*bearer("sk-a"), ("x-request-id", "deaf")])
        hasty.wait_for("200 cancelled request_id=deaf", 60)
        hasty.wait_for("CANCELLED cancelled request_id=deaf", 60)
        with pytest.raises(grpc.RpcError):
            list(call)


def test_tls_handshakes_count_as_connections_and_have_a_deadline(site, tmp_path):
    certificate, key = write_identity(tmp_path, "server")
    flags = ("--ssl-certfile", certificate, "--ssl-keyfile", key, "--max-connections", 8, "--upload-timeout", 2)
    with Gateway(*site.joining, *flags) as gateway:
        clients = [connect(gateway.url, b"\x16\x03\x01") for _ in range(40)]
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"{gateway.url}/live", verify=trust).status_code == 200
        assert psutil.Process(gateway.process.pid).num_fds() < 40 + 8
        assert {rest(client) for client in clients} == {b""}
        assert "Traceback" not in gateway.log
