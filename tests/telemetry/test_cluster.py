"""Probes, metrics, traces and logs of one running cluster."""

import signal
import socket
import subprocess

import grpc
import httpx
import pytest
import redis

from cleave.cluster.store import PROTOCOL
from cleave.v1 import inference_pb2 as api
from cleave.v1.cluster_pb2 import Member
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.launch import CLEAVE, Redis, until
from tests.telemetry.rig import KEY, Gateway, Rig, Scrape, thinking_checkpoint

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
BEARER = ("authorization", f"Bearer {KEY}")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Redis() as store, Rig(thinking_checkpoint(tmp_path_factory.mktemp("model"))) as rig:
        rig.redis = redis.Redis.from_url(store.url)
        rig.flags += ("--redis-url", store.url)
        decode = rig.start("decode", "--local-prefill-tokens", 0)  # so small a model is quicker than any transfer
        until(lambda: decode.probe("/live") == 200)
        rig.live_before_listening = "is listening" not in decode.log
        rig.start("prefill")
        rig.start("preprocessor")
        rig.gateway = rig.services["gateway"] = rig.enter_context(Gateway(*rig.flags))
        until(lambda: len(rig.gateway.members()) == 4 and rig.services["prefill"].probe("/health") == 200, 600)
        rig.decode_without_postprocessor = decode.probe("/health")
        rig.start("postprocessor")
        until(lambda: all(each.probe("/health") == 200 for each in rig.services.values()) and rig.gateway.healthy())
        yield rig


def complete(gateway, first_id, headers=None, **fields):
    """A prompt of 100 tokens, which shares no block with that of another `first_id`."""
    body = {"prompt": [first_id, *range(100, 199)], "max_tokens": 8, "ignore_eos": True}
    return gateway.http.post("/v1/completions", json=body | fields, headers=headers)


def growth(service, action):
    before = service.scrape()
    action()
    after = service.scrape()
    return lambda name, **labels: after(name, **labels) - before(name, **labels)


def shape(spans):
    names = {span.id: span.name for span in spans}
    return sorted((span.service, span.name, names.get(span.parent, "")) for span in spans)


def test_a_worker_is_live_while_it_loads_and_ready_only_with_its_front_end(rig):
    assert rig.live_before_listening
    assert rig.decode_without_postprocessor == 503


def test_a_taken_metrics_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ended = subprocess.run([*CLEAVE, "gateway", "--metrics-port", str(port)], capture_output=True, text=True)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert f"port {port}" in line and "--metrics-port" in line


def test_tokens_and_cache_hits_are_counted(rig):
    computed = rig.services["prefill"].scrape()("cleave_prefill_tokens_total")
    grew = growth(rig.gateway, lambda: [complete(rig.gateway, 20) for _ in range(2)])
    assert grew("cleave_requests_total", kind="generate", outcome="ok") == 2
    assert grew("cleave_prompt_tokens_total") == 200
    assert grew("cleave_cached_tokens_total") == 96  # six whole blocks of 16
    assert grew("cleave_generated_tokens_total") == 16
    assert 2 <= grew("cleave_token_gap_seconds_count") <= 14
    assert rig.services["prefill"].scrape()("cleave_prefill_tokens_total") - computed == 100 + 4
    assert rig.services["postprocessor"].scrape()("cleave_replies_total", finish_reason="length") >= 2
    assert rig.services["preprocessor"].scrape()("cleave_prepare_seconds_count") >= 2
    assert rig.services["decode"].scrape()("cleave_decode_gap_seconds_count") >= 2


def test_the_stages_add_up_to_the_ttft(rig):
    grew = growth(rig.gateway, lambda: complete(rig.gateway, 21, n=3))
    assert grew("cleave_first_token_seconds_count") == 1
    for stage in ("prepare", "queue", "prefill", "transfer", "relay"):
        assert grew("cleave_first_token_stage_seconds_sum", stage=stage) > 0
    assert grew("cleave_first_token_stage_seconds_sum") == pytest.approx(grew("cleave_first_token_seconds_sum"))


def test_only_reasoning_that_a_budget_ends_counts_as_forced(rig):
    def chat(budget):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        return rig.gateway.http.post("/v1/chat/completions", json=body | {"reasoning_max_tokens": budget})

    cut, free = growth(rig.gateway, lambda: chat(4)), growth(rig.gateway, lambda: chat(100))
    assert (cut("cleave_forced_thoughts_total"), cut("cleave_reasoning_tokens_total")) == (1, 4)
    assert (free("cleave_forced_thoughts_total"), free("cleave_reasoning_tokens_total")) == (0, 12)


def test_a_running_stream_shows_in_kv_use_and_heartbeats_and_its_leaving_as_cancelled(rig):
    gateway, decode = rig.gateway, rig.services["decode"]
    before = gateway.scrape()("cleave_requests_total", outcome="cancelled")
    body = {"prompt": "a", "max_tokens": 8000, "n": 16, "ignore_eos": True, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body):
        until(lambda: decode.scrape()("cleave_kv_blocks_held", role="decode") > 0)
    until(lambda: gateway.scrape()("cleave_requests_total", outcome="cancelled") == before + 1)
    until(lambda: decode.scrape()("cleave_kv_blocks_held") == 0)

    def reported():
        records = rig.redis.hvals(f"cleave:{PROTOCOL}:members")
        loads = {member.role: member.load for member in map(Member.FromString, records)}
        return loads["gateway"].ttft_seconds > 0 and loads["decode"].itl_seconds > 0

    until(reported)


def test_the_public_metrics_need_a_key_and_name_members_apart_from_their_own_series(rig):
    assert httpx.get(f"{rig.gateway.url}/metrics").status_code == 401
    public = Scrape(rig.gateway.http.get("/metrics").text)
    (decode,) = rig.gateway.members("decode")
    assert public("cleave_member_kv_blocks_capacity", member=decode["id"], role="decode") == decode["blocks_total"]
    assert public("cleave_queue_length") == 0
    assert "cleave_kv_blocks_capacity" not in public.text
    assert rig.services["decode"].scrape()("cleave_kv_blocks_capacity") == decode["blocks_total"]
    assert not any("cleave_member_" in service.scrape().text for service in rig.services.values())


def test_one_trace_crosses_all_five_services_under_the_callers_span(rig):
    response = complete(rig.gateway, 22, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"}, n=2)
    spans = rig.collector.trace_of(response.headers["x-request-id"], 7)
    assert shape(spans) == [
        ("decode", "decode", "postprocess"),
        ("gateway", "attempt", "generate"),
        ("gateway", "generate", ""),
        ("gateway", "queue", "generate"),
        ("postprocessor", "postprocess", "attempt"),
        ("prefill", "prefill", "decode"),
        ("preprocessor", "prepare", "generate"),
    ]
    assert {(span.trace, span.failed, span.facts["cleave.outcome"]) for span in spans} == {(TRACE, False, "ok")}
    (root,) = [span for span in spans if span.name == "generate"]
    assert (root.parent, root.facts["cleave.prompt_tokens"], root.facts["cleave.generated_tokens"]) == (CALLER, 100, 16)


def test_a_grpc_embedding_is_traced_too(rig):
    with grpc.insecure_channel(rig.gateway.grpc_address) as channel:
        request = api.Request(prompts=[api.Prompt(text="Hello")])
        response = InferenceStub(channel).Embed(request, metadata=[BEARER, ("traceparent", f"00-{TRACE}-{CALLER}-01")])
    spans = rig.collector.trace_of(response.id, 5)
    assert ("prefill", "pool", "attempt") in shape(spans)
    assert {span.trace for span in spans} == {TRACE}


def test_an_unsampled_caller_leaves_no_spans_and_a_malformed_one_begins_a_trace(rig):
    unsampled = complete(rig.gateway, 23, headers={"traceparent": f"00-{TRACE}-{CALLER}-00"})
    malformed = complete(rig.gateway, 24, headers={"traceparent": "00-nonsense"})
    assert len({span.trace for span in rig.collector.trace_of(malformed.headers["x-request-id"], 7)} - {TRACE}) == 1
    assert unsampled.headers["x-request-id"].encode() not in rig.collector.received


def test_every_service_logs_the_request_id_and_nothing_records_text_or_keys(rig):
    private = "my-private-words"
    good = complete(rig.gateway, 0, prompt=private * 4, stop=private, user=private).headers["x-request-id"]
    bad = complete(rig.gateway, 25, model=private)
    assert private in bad.text
    (span,) = rig.collector.trace_of(bad.headers["x-request-id"], 1)
    assert (span.failed, span.facts["cleave.outcome"]) == (True, "model_not_found")
    trace = rig.collector.trace_of(good, 7)[0].trace

    for role, service in rig.services.items():
        assert {record["role"] for record in service.records() if record.get("request_id") == good} == {role}
    (line,) = [each for each in rig.gateway.records() if each.get("request_id") == good and each["level"] == "info"]
    assert (line["outcome"], line["generated_tokens"], line["trace_id"]) == ("ok", 8, trace)
    assert rig.gateway.scrape()("cleave_http_responses_total", status="404") == 1
    recorded = [rig.collector.received.decode("latin-1"), rig.gateway.http.get("/internal/overview").text]
    recorded += [service.log + service.scrape().text for service in rig.services.values()]
    assert not [text for text in recorded if private in text or KEY in text]


def test_a_browser_without_a_key_gets_the_bare_page_and_no_data(rig):
    url, browser = rig.gateway.url, {"accept": "text/html"}
    page = httpx.get(url, headers=browser)
    assert (page.status_code, page.text) == (401, rig.gateway.http.get("/").text)
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'sha256-")
    for response in (httpx.get(url), httpx.get(f"{url}/internal/overview", headers=browser)):
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_a_resume_shows_in_the_metrics_the_trace_and_the_timeline(rig):
    gateway, before = rig.gateway, rig.gateway.scrape()
    (victim,) = gateway.members("postprocessor")
    body = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        rig.services["postprocessor"].process.kill()
        until(lambda: gateway.scrape()("cleave_resumes_total") > before("cleave_resumes_total"))
        assert rig.services["decode"].probe("/health") == 200  # the gate stays open
        rig.start("postprocessor")
        assert response.read().endswith(b"data: [DONE]\n\n")
    request_id, after = response.headers["x-request-id"], gateway.scrape()
    assert after("cleave_generated_tokens_total") - before("cleave_generated_tokens_total") == 3000
    assert after("cleave_first_token_seconds_count") - before("cleave_first_token_seconds_count") == 1

    until(lambda: any(span.name == "generate" for span in rig.collector.trace_of(request_id, 1)))
    spans = {span.name: span for span in rig.collector.trace_of(request_id, 1)}
    assert spans["attempt"].failed and spans["attempt"].facts["cleave.postprocessor"] == victim["id"]
    assert not spans["resume"].failed and 0 < spans["resume"].facts["cleave.replayed_tokens"] < 3000
    steps = gateway.http.get("/internal/overview").json()["requests"][0]["steps"]
    story = [step["name"] for step in steps if step["name"] in ("decode", "resume")]
    assert (story[:2], story[-1]) == (["decode", "resume"], "decode")
    assert [step["end"] for step in steps[:-1]] == [step["start"] for step in steps[1:]]


def test_a_leaving_gateway_serves_through_its_delay_and_then_sends_grpc_clients_away(rig):
    with Gateway(*rig.flags, "--shutdown-delay", 5, "--grace-period", 60) as gateway:
        until(gateway.healthy)
        assert gateway.probe("/health") == 200
        assert "connection" not in complete(gateway, 26).headers
        with grpc.insecure_channel(gateway.grpc_address) as channel:
            states = []
            channel.subscribe(states.append)
            # Unread, it holds the drain open.
            sampling = api.Sampling(max_tokens=8000, n=32, ignore_eos=True)
            request = api.Request(prompts=[api.Prompt(text="a")], sampling=sampling)
            call = InferenceStub(channel).Generate(request, metadata=[BEARER])
            next(call)

            gateway.process.send_signal(signal.SIGTERM)
            until(lambda: gateway.probe("/health") == 503)
            late = complete(gateway, 26, max_tokens=1)
            assert (late.status_code, late.headers["connection"]) == (200, "close")
            assert not gateway.healthy()

            until(lambda: states[-1] != grpc.ChannelConnectivity.READY)
            assert call.is_active()
            assert complete(gateway, 26).status_code == 503
            call.cancel()
        assert gateway.process.wait(60) == 0
        assert "Traceback" not in gateway.log
