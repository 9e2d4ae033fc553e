"""The gateway as a process: its ports, keys, TLS, overload and shutdown. Each test adds its own to one cluster."""

import datetime
import ipaddress
import signal
import socket
import ssl
import subprocess

import grpc
import httpx
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from cleave.errors import StartupError
from cleave.gateway.listeners import load_tls
from cleave.settings import Settings
from cleave.v1 import inference_pb2 as api
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.launch import CLEAVE, SMOL, Cluster, ClusterApi, Process, Redis, free_port, until
from tests.gateway.wire import FRANCE, FRANCE_IDS, refusal

SECRET = "a secret for these tests"
PROMPT = api.Request(prompts=[api.Prompt(text=FRANCE)])


class Gateway(Process, ClusterApi):
    def __init__(self, *flags, port=0):
        super().__init__([*CLEAVE, "gateway", "--port", port, *flags])

    def __enter__(self):
        url, self.grpc_address = self.wait_for(r"listening on (\S+) \(HTTP\) and (\S+) \(gRPC\)").groups()
        self.connect(url)
        return self

    def stream(self, max_tokens):
        return self.client.completions.create(
            model=SMOL, prompt=FRANCE, max_tokens=max_tokens, stream=True, extra_body={"ignore_eos": True}
        )


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def joining(redis):
    """The flags that join a cluster with three slots."""
    flags = ("--redis-url", redis.url, "--cluster-secret", SECRET)
    with Cluster(*flags, "--prefill", 0, "--max-num-seqs", 3):
        yield flags


def write_identity(folder, name, password=None):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return folder / f"{name}.crt", folder / f"{name}.key"


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value


def bearer(key):
    return [("authorization", f"Bearer {key}")]


@pytest.fixture(scope="module")
def guarded(joining, tmp_path_factory):
    certificate, key = write_identity(tmp_path_factory.mktemp("tls"), "server")
    flags = [flag for name in ("first", "second", "third") for flag in ("--api-key", f"sk-{name}")]
    flags += ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--rate-limit", 5, "--max-body-bytes", 1000]
    with (
        Gateway(*joining, *flags, "--log-level", "debug") as gateway,
        httpx.Client(base_url=gateway.url, verify=ssl.create_default_context(cafile=certificate)) as gateway.http,
        grpc.secure_channel(gateway.grpc_address, grpc.ssl_channel_credentials(certificate.read_bytes())) as channel,
    ):
        gateway.channel = channel
        until(gateway.healthy)
        yield gateway


def test_only_the_health_routes_are_open(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer("sk-first")).json()["paths"]
    calls = [(method, path) for path, methods in paths.items() for method in methods]
    for method, path in [*calls, ("get", "/openapi.json"), ("get", "/health/"), ("get", "/nothing")]:
        for headers in [], bearer("sk-wrong"):
            response = guarded.http.request(method, path, headers=headers)
            if path in ("/health", "/live"):
                assert response.status_code == 200
            elif path.startswith("/v1/messages"):
                assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
            else:
                assert refusal(response, 401)["code"] == "invalid_api_key"


def test_only_grpc_s_health_is_open(guarded):
    stub = InferenceStub(guarded.channel)
    assert health_pb2_grpc.HealthStub(guarded.channel).Check(health_pb2.HealthCheckRequest()).status == 1
    for call in (
        lambda: next(stub.Generate(PROMPT)),
        lambda: stub.Tokenize(PROMPT, metadata=bearer("sk-wrong")),
        lambda: stub.ListModels(api.ListModelsRequest()),
        ProtoReflectionDescriptorDatabase(guarded.channel).get_services,
    ):
        assert failure(call).code() == grpc.StatusCode.UNAUTHENTICATED
    assert stub.ListModels(api.ListModelsRequest(), metadata=bearer("sk-first")).models[0].id == SMOL


def test_neither_port_speaks_without_tls(guarded):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{guarded.url.replace('https', 'http')}/live")
    with grpc.insecure_channel(guarded.grpc_address) as channel:
        assert failure(lambda: InferenceStub(channel).Tokenize(PROMPT)).code() == grpc.StatusCode.UNAVAILABLE


def test_a_key_s_rate_spans_both_apis_and_spares_other_keys(guarded):
    def over_http(key):
        return guarded.http.post("/tokenize", json={"prompt": FRANCE}, headers=bearer(key))

    def over_grpc(key):
        return InferenceStub(guarded.channel).Tokenize(PROMPT, metadata=bearer(key))

    assert [over_http("sk-second").json()["tokens"] for _ in range(3)] == [FRANCE_IDS] * 3
    assert [over_grpc("sk-second").prompts[0].ids for _ in range(2)] == [FRANCE_IDS] * 2
    response, error = over_http("sk-second"), failure(lambda: over_grpc("sk-second"))
    assert refusal(response, 429)["code"] == "rate_limit_exceeded"
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert 1 <= int(dict(error.trailing_metadata())["retry-after"]) <= int(response.headers["retry-after"]) <= 12
    assert over_http("sk-first").status_code == 200


def test_the_size_limit_holds_for_plain_and_chunked_bodies_and_grpc(guarded):
    def post(content):
        return guarded.http.post("/tokenize", content=content, headers=bearer("sk-third"))

    body = b'{"prompt": "a"}'.ljust(1000)
    assert post(body).status_code == post(iter([body[:9], body[9:]])).status_code == 200
    for content in body + b" ", iter([body] * 1000):
        assert "1000 bytes" in refusal(post(content), 413)["message"]
    large = api.Request(prompts=[api.Prompt(text="a" * 1000)])
    error = failure(lambda: InferenceStub(guarded.channel).Tokenize(large, metadata=bearer("sk-third")))
    assert (error.code(), "1000" in error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)


def test_prompts_and_keys_stay_out_of_the_log(guarded):
    for key, fields, status in [("sk-first", {}, 200), ("sk-first", {"top_k": "Xanadu"}, 400), ("sk-wrong", {}, 401)]:
        body = {"prompt": "Xanadu", "max_tokens": 1} | fields
        assert guarded.http.post("/v1/completions?Xanadu", json=body, headers=bearer(key)).status_code == status
    assert "Xanadu" not in guarded.log and "sk-" not in guarded.log


def test_a_full_cluster_answers_429_and_a_drain_ends_every_stream_in_the_open(joining):
    with Gateway(*joining, "--max-queued-requests", 0, "--grace-period", 5) as gateway:
        until(gateway.healthy)
        with grpc.insecure_channel(gateway.grpc_address) as channel:
            endless = api.Request(prompts=PROMPT.prompts, sampling=api.Sampling(max_tokens=8000, ignore_eos=True))
            call = InferenceStub(channel).Generate(endless)
            next(call)
            first, second = gateway.stream(8000), gateway.stream(8000)
            with pytest.raises(openai.RateLimitError) as full:
                gateway.stream(1)
            assert full.value.response.headers["retry-after"] == "1"
            second.close()
            until(lambda: gateway.members("decode")[0]["requests"] == 2)

            short = gateway.stream(4)
            gateway.process.send_signal(signal.SIGTERM)
            until(lambda: not gateway.healthy())
            assert gateway.http.get("/live").status_code == 200
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2
            assert refusal(gateway.http.post("/v1/completions", json={"prompt": "a"}), 503)["code"] == "unavailable"
            assert list(short)[-1].choices[0].finish_reason == "length"
            with pytest.raises(openai.APIError, match="shut down before"):
                list(first)
            error = failure(lambda: list(call))
            assert (error.code(), "shut down before" in error.details()) == (grpc.StatusCode.UNAVAILABLE, True)
        assert gateway.process.wait(30) == 0
        assert "Traceback" not in gateway.log


def neighbouring_ports():
    """A free port, and a socket that holds the next one."""
    while True:
        port = free_port()
        try:
            return port, socket.create_server(("127.0.0.1", port + 1))
        except OSError:
            continue


@pytest.mark.parametrize("taken", [False, True])
def test_grpc_takes_the_next_port_if_it_is_free(redis, taken):
    port, neighbour = neighbouring_ports()
    with neighbour:
        if not taken:
            neighbour.close()
        with Gateway("--redis-url", redis.url, "--cluster-name", "empty", port=port) as gateway:
            assert (gateway.grpc_address == f"127.0.0.1:{port + 1}") != taken
            assert (f"Port {port + 1} is taken" in gateway.log) == taken
            assert (gateway.http.get("/live").status_code, gateway.http.get("/health").status_code) == (200, 503)
            gateway.process.send_signal(signal.SIGINT)
            assert gateway.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port {taken}", "127.0.0.1:{taken}: Address already in use"),
        ("--grpc-port {taken}", "127.0.0.1:{taken}: Address already in use. Check --grpc-port"),
        ("--ssl-certfile absent.crt", "absent.crt: No such file"),
    ],
)
def test_a_start_that_cannot_work_ends_with_one_line(redis, tmp_path, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = holder.getsockname()[1]
        command = [*CLEAVE, "gateway", "--redis-url", redis.url, "--port", "0", *flags.format(taken=taken).split()]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    (line,) = (ended.stdout + ended.stderr).splitlines()
    assert ended.returncode == 1 and cause.format(taken=taken) in line


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        (None, "a.key", "--ssl-keyfile needs --ssl-certfile"),
        ("a.crt", "absent.key", "absent.key: No such file"),
        ("a.key", "a.crt", "a.key must hold a PEM certificate"),
        ("a.crt", "b.key", "does not belong to the certificate"),
        ("locked.crt", "locked.key", "has a password"),
    ],
)
def test_unusable_tls_files_are_told_apart(tmp_path, monkeypatch, certificate, key, cause):
    monkeypatch.chdir(tmp_path)
    for name, password in ("a", None), ("b", None), ("locked", b"word"):
        write_identity(tmp_path, name, password)
    with pytest.raises(StartupError, match=cause):
        load_tls(Settings(ssl_certfile=certificate, ssl_keyfile=key))
