"""What agents send and expect: Anthropic's Messages API and Codex's Responses, through the vendors' SDKs."""

import gzip
import json
import zlib

import anthropic
import httpx
import pytest
from anthropic.types import Message
from openai.types.responses import Response

from tests.gateway.actor import KEY, acting, call
from tests.gateway.wire import HELLO, WEATHER, nested, refusal

CONTEXT, BODY_LIMIT = 4096, 1 << 20
ASK = {"model": "actor", "max_tokens": 200, "messages": HELLO}
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
RUN = {"type": "function", "name": "run", "parameters": {"type": "object", "properties": {"line": {"const": "ls"}}}}
CODEX_TOOLS = [
    RUN,
    {"type": "namespace", "name": "files", "description": "Files", "tools": [RUN, RUN | {"name": "list"}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search", "external_web_access": False},
]


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    with acting(tmp_path_factory.mktemp("actor"), CONTEXT, "--max-body-bytes", BODY_LIMIT) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def claude(actor):
    return anthropic.Anthropic(base_url=actor.url, api_key=KEY, max_retries=0, timeout=120)


def both_ways(claude, **fields):
    """The whole message, once the SDK has added the stream up to the same."""
    whole = claude.messages.create(**ASK | fields)
    Message.model_validate(whole.to_dict())
    with claude.messages.stream(**ASK | fields) as stream:
        opening = next(iter(stream)).message.usage
        prompt = opening.input_tokens + opening.cache_read_input_tokens
        streamed = stream.get_final_message()

    def facts(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert facts(streamed) == facts(whole)
    assert prompt == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    return whole


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_finishes_a_loop_with_the_second_turn_from_the_cache(actor, claude, stream):
    actor.script(
        f"Hm.</think>Let me see.{call('weather', city='Rome')}{call('weather', city='北京')}", "So.</think>Sunny."
    )
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Sunny."

    thinking = {"type": "enabled", "budget_tokens": 100}
    runner = claude.beta.messages.tool_runner(
        **ASK, system=f"Streams: {stream}", tools=[weather], thinking=thinking, stream=stream
    )
    first, second = (turn.get_final_message() if stream else turn for turn in runner)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.content[0].thinking, first.stop_reason, asked) == ("Hm.", "tool_use", ["Rome", "北京"])
    assert (second.content[1].text, second.stop_reason) == ("Sunny.", "end_turn")
    first_prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > first_prompt - 64 > 0


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_thinking_budget_is_exact(actor, claude, budget):
    actor.script("0123456789" * 3)
    thinking = {"type": "enabled", "budget_tokens": budget}
    message = both_ways(claude, thinking=thinking, output_config={"effort": "low"})
    assert message.usage.output_tokens_details.thinking_tokens == budget
    assert [block.thinking for block in message.content[:-1]] == ["0123456"[:budget]] * bool(budget)
    assert message.content[-1].text == ("0123456789" * 3)[budget:]


def test_each_way_to_end_has_its_reason(actor, claude):
    actor.script("One. Two.")
    stopped = both_ways(claude, stop_sequences=["Two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One. ", "stop_sequence", "Two")
    assert {both_ways(claude, max_tokens=most).stop_reason for most in (0, 1)} == {"max_tokens"}
    assert both_ways(claude, max_tokens=32_000).stop_reason == "end_turn"
    framing = claude.messages.count_tokens(model="actor", messages=[{"role": "user", "content": ""}]).input_tokens
    full = both_ways(claude, messages=[{"role": "user", "content": "7" * (CONTEXT - 1 - framing)}])
    assert full.stop_reason == "model_context_window_exceeded"

    actor.script(call("weather", days=[1], city="Rome and more"))
    whole = both_ways(claude, tools=[TOOL]).usage.output_tokens
    cut = claude.messages.create(**ASK | {"max_tokens": whole - 8}, tools=[TOOL])
    assert (cut.stop_reason, cut.content[0].input["days"]) == ("max_tokens", [1])


def test_a_chosen_tool_and_an_output_format_are_enforced(actor, claude):
    actor.script(call("weather", city="Oslo"))
    greedy, choice = {"extra_body": {"temperature": 0}}, {"type": "tool", "name": "weather"}
    (block,) = both_ways(claude, tools=[TOOL], tool_choice=choice, **greedy).content
    assert block.input["city"] in ("Paris", "Rome")
    actor.script("[No.")
    output = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert json.loads(both_ways(claude, output_config=output, **greedy).content[0].text) == [1]


def test_counts_are_those_of_the_prompts(actor, claude):
    actor.script("Hi.")
    fields = {"model": "actor", "messages": HELLO, "system": "Be brief.", "tools": [TOOL]}
    usage = claude.messages.create(**fields, max_tokens=1).usage
    assert claude.messages.count_tokens(**fields).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    fields = {"model": "actor", "input": HELLO, "instructions": "Be brief.", "tools": CODEX_TOOLS}
    usage = actor.client.responses.create(**fields, max_output_tokens=1).usage
    assert actor.client.responses.input_tokens.count(**fields).input_tokens == usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "status", "kind", "said"),
    [
        (
            {"extra_headers": {"X-Api-Key": "wrong", "Authorization": "Bearer wrong"}},
            401,
            "authentication_error",
            "not valid",
        ),
        ({"extra_body": {"thread": {"type": "continue"}}}, 404, "not_found_error", "whole conversation"),
        ({"model": "other"}, 404, "not_found_error", "other"),
        ({"messages": [{"role": "user", "content": 1}]}, 400, "invalid_request_error", "messages[0].content"),
        ({"stop_sequences": [""], "stream": True}, 400, "invalid_request_error", "stop_sequences"),
        ({"system": "7" * CONTEXT}, 400, "invalid_request_error", "prompt is too long"),
        ({"system": "7" * BODY_LIMIT}, 413, "request_too_large", "--max-body-bytes"),
        ({"metadata": nested(200)}, 400, "invalid_request_error", "nesting"),
    ],
)
def test_errors_have_anthropics_form(claude, fields, status, kind, said):
    with pytest.raises(anthropic.APIStatusError) as raised:
        claude.messages.create(**ASK | fields)
    error = raised.value
    assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
    assert said in error.body["error"]["message"]
    assert error.request_id == error.body["request_id"]


def test_either_header_may_hold_the_key(actor):
    def status(**headers):
        return httpx.get(
            f"{actor.url}/v1/models", headers={k.replace("_", "-"): v for k, v in headers.items()}
        ).status_code

    assert status(x_api_key=KEY) == status(x_api_key=KEY, authorization="Bearer no") == 200
    assert status(x_api_key="no", authorization=f"Bearer {KEY}") == 200
    assert status(x_api_key="no") == status() == 401


def test_the_openapi_document_has_the_routes_and_their_errors(actor):
    paths = actor.http.get("/openapi.json").json()["paths"]
    for path, streams in (("messages", True), ("messages/count_tokens", False), ("responses/input_tokens", False)):
        responses = paths[f"/v1/{path}"]["post"]["responses"]
        assert ("text/event-stream" in responses["200"]["content"]) == streams
        assert ("MessageError" in json.dumps(responses["400"])) == path.startswith("messages")


def test_each_kind_of_tool_gets_its_own_kind_of_call_and_takes_it_back(actor):
    patch = '*** Begin Patch\n+"é"\n'
    calls = call("run", line="ls"), call("files__run"), call("list"), call("patch", input=patch)
    actor.script("".join(calls) + call("tool_search", query="mail"), call("send"))
    with actor.client.responses.stream(model="actor", input=HELLO, tools=CODEX_TOOLS) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.custom_tool_call_input.delta")
        first = stream.get_final_response()
    *called, search = first.output
    assert [(item.type, item.namespace, item.name) for item in called] == [
        ("function_call", None, "run"),
        ("function_call", "files", "run"),
        ("function_call", "files", "list"),
        ("custom_tool_call", None, "patch"),
    ]
    assert (text, called[-1].input, search.type, search.arguments) == (
        patch,
        patch,
        "tool_search_call",
        {"query": "mail"},
    )
    actor.wait_for(r"Hosted tools are left out .*web_search")

    found = {"type": "namespace", "name": "mail", "tools": [RUN | {"name": "send", "defer_loading": True}]}
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done."} for item in called]
    results.append({"type": "tool_search_output", "call_id": search.call_id, "tools": [found]})
    raw = actor.client.responses.with_raw_response.create(
        model="actor", input=[*HELLO, *first.output, *results], tools=CODEX_TOOLS
    )
    (sent,) = Response.model_validate_json(raw.content).output
    assert (sent.namespace, sent.name) == ("mail", "send")


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(actor):
    actor.script(call("run", line="ls"))
    fields = {"model": "actor", "input": HELLO, "tools": CODEX_TOOLS, "parallel_tool_calls": False}
    free = actor.client.responses.create(**fields)
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "list"}, {"type": "web_search"}]}
    forced = actor.client.responses.create(**fields, tool_choice=allowed | {"mode": "required"}, max_output_tokens=99)
    assert [item.name for item in free.output + forced.output] == ["run", "list"]
    unforced = actor.client.responses.create(**fields, tool_choice=allowed | {"mode": "auto"}, max_output_tokens=99)
    assert "run" not in [getattr(item, "name", None) for item in unforced.output]
    assert unforced.usage.input_tokens == free.usage.input_tokens


def test_a_custom_tools_regular_expression_is_enforced(actor):
    actor.script(call("pick", input="none"))
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "a|b"}}
    (item,) = actor.client.responses.create(model="actor", input=HELLO, tools=[tool], parallel_tool_calls=False).output
    assert item.input in ("a", "b")


def post_packed(actor, content, encoding="gzip"):
    return actor.http.post("/tokenize", content=content, headers={"Content-Encoding": encoding})


@pytest.mark.parametrize("padding", [0, BODY_LIMIT - 100])
def test_a_packed_body_is_read_as_the_plain_one(actor, padding):
    body = b" " * padding + json.dumps({"prompt": "Hello"}).encode()
    plain = actor.http.post("/tokenize", content=body).json()
    packed, halves = gzip.compress(body), gzip.compress(body[:9]) + gzip.compress(body[9:])
    trickle = (packed[at : at + 7] for at in range(0, len(packed), 7))
    for content, encoding in (
        (packed, "GZip"),
        (halves, "x-gzip"),
        (trickle, "gzip"),
        (zlib.compress(body), "deflate"),
    ):
        assert post_packed(actor, content, encoding).json() == plain
    assert post_packed(actor, body, "identity").json() == plain


def test_a_packed_body_is_held_to_the_limits(actor):
    assert refusal(post_packed(actor, gzip.compress(b" " * (BODY_LIMIT + 1))), 413)["code"] == "request_too_large"
    for content, encoding, said in (
        (gzip.compress(b"[" * 200), "gzip", "nesting"),
        (gzip.compress(b"{}")[:-1], "gzip", "cut short"),
        (gzip.compress(b"") * 5000, "gzip", "gzip members"),
        (b'{"prompt": "a"}', "gzip", "not compressed"),
        (b"", "zstd", "zstd is not supported"),
    ):
        assert said in refusal(post_packed(actor, content, encoding))["message"]


def test_a_bad_token_is_never_generated(actor):
    actor.script("7")
    ask = ASK | {"max_tokens": 1, "return_token_ids": True}
    (seven,) = actor.http.post("/v1/chat/completions", json=ask).json()["choices"][0]["message"]["completion_token_ids"]
    reply = actor.http.post("/v1/chat/completions", json=ask | {"bad_words_token_ids": [seven]}).json()
    assert reply["choices"][0]["message"]["completion_token_ids"] != [seven]
    error = refusal(actor.http.post("/v1/chat/completions", json=ask | {"bad_words_token_ids": [10**6]}))
    assert error["param"] == "bad_words_token_ids"
