"""Bad input gets OpenAI's error, with the field's name."""

import codecs
import json

import openai
import pytest

from tests.gateway.wire import FRANCE, FRANCE_IDS, HELLO, refusal

CHAT, TEXT, RESPONSES, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"
SMALLEST = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "a"}, RESPONSES: {"input": "a"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (TEXT, {"prompt": [1, 49152]}, "prompt"),
        (TEXT, {"prompt": [1, -1]}, "prompt"),
        (TEXT, {"prompt": [1, 2**31]}, "prompt[1]"),
        (TEXT, {"prompt": ["a", 1]}, "prompt[1]"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt"),
        (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"word": 1}}, "logit_bias.word"),
        (TEXT, {"stop_token_ids": [49152]}, "stop_token_ids"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"seed": 10**400}, "seed"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"top_k": 1.5}, "top_k"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": True}, "n"),
        (TEXT, {"max_tokens": 2**31}, "max_tokens"),
        (TEXT, {"echo": True, "logprobs": 1000}, "logprobs"),
        (TEXT, {"suffix": "b"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"guided_regex": "("}, "guided_regex"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        (CHAT, {"chat_template_kwargs": {"\ud800": 1}}, "chat_template_kwargs.?"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 1000}, "top_logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "response_format"),
        (CHAT, {"logits_processors_args": {"thinking_budget": "10"}}, "logits_processors_args.thinking_budget"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"role": "wizard", "content": "a"}]}, "input"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": "a", "dimensions": 577}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_field_is_named_also_when_a_stream_was_asked_for(cluster, path, fields, param):
    for stream in False, True:
        body = json.dumps(SMALLEST.get(path, {}) | {"stream": stream} | fields)
        error = refusal(cluster.http.post(path, content=body))
        assert (error["type"], error["param"]) == ("invalid_request_error", param), error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b"null", "must be a JSON object"),
        (b"NaN", "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "`prompt`: it should be valid UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_body_that_is_no_json_object_is_told_why(cluster, body, cause):
    assert cause in refusal(cluster.http.post(TEXT, content=body))["message"]


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_a_file_saved_on_windows_and_sent_by_plain_curl_works(cluster, headers):
    body = codecs.BOM_UTF8 + json.dumps({"prompt": FRANCE}, indent=1).replace("\n", "\r\n").encode() + b"\r\n"
    assert cluster.http.post("/tokenize", content=body, headers=headers).json()["tokens"] == FRANCE_IDS


def test_too_long_a_request_gets_the_words_that_frameworks_match(cluster):
    with pytest.raises(openai.BadRequestError) as raised:
        cluster.client.completions.create(model=cluster.model, prompt=FRANCE, max_tokens=8188, stream=True)
    assert raised.value.code == "context_length_exceeded"
    assert raised.value.body["message"].startswith("This model's maximum context length is 8192")


def test_an_unknown_model_is_not_found(cluster):
    for response in (
        cluster.http.get("/v1/models/other"),
        cluster.http.post(CHAT, json={"model": "other", "messages": HELLO, "stream": True}),
        cluster.http.post(EMBED, json={"model": "other", "input": "a"}),
        cluster.http.post("/detokenize", json={"model": "other", "tokens": [1]}),
    ):
        assert refusal(response, 404)["code"] == "model_not_found"


def test_unknown_routes_and_methods_get_the_same_form_of_error(cluster):
    assert refusal(cluster.http.post("/chat/completions", json={}), 404)["code"] == "unknown_url"
    response = cluster.http.get(CHAT)
    assert (refusal(response, 405)["code"], response.headers["allow"]) == ("method_not_allowed", "POST")
    assert len({cluster.http.get(path).headers["x-request-id"] for path in ("/live", "/live", "/nothing")}) == 3
