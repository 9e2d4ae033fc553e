"""What the gateway's tests share: a known prompt and its reply, and readers for streams and errors."""

import json
from pathlib import Path

# transformers' greedy reply to "The capital of France is".
_CASE = json.loads((Path(__file__).parents[1] / "reference" / "smollm2.json").read_text())["cases"][1]
FRANCE = "The capital of France is"
FRANCE_IDS = _CASE["prompt"]
PARIS_IDS = _CASE["tokens"][:4]
PARIS_LOGPROBS = _CASE["logprobs"][:4]
PARIS_PIECES = [" Paris", ".", " Paris", " is"]
PARIS = "".join(PARIS_PIECES)

HELLO = [{"role": "user", "content": "Say hello."}]
WEATHER = {
    "name": "weather",
    "description": "Tells the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def event_data(stream):
    """Each event's JSON, or the string "[DONE]"."""
    lines = stream.split(b"\n")
    return ["[DONE]" if line == b"data: [DONE]" else json.loads(line[6:]) for line in lines if line[:6] == b"data: "]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value
