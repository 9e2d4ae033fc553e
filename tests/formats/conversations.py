"""Conversations in OpenAI's shape. Each word in capitals is a text that the model must be shown."""

import json
import re

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "filter": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "zip": {"type": "string"},
    },
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "WEATHERTOOL", "parameters": SCHEMA}
CLOCK = {"name": "clock", "description": "CLOCKTOOL", "parameters": {"type": "object", "properties": {}}}
ODD_TOOLS = [
    {"name": "BARETOOL"},
    {
        "name": "ODDTOOL",
        "parameters": {
            "properties": {
                "description": {"type": "string", "description": "NAMEDLIKEAKEYWORD"},
                "LEVEL": {"type": "integer", "enum": [1, 2], "default": 1},
                "ANYTHING": True,
                "MAYBE": {"type": ["number", "null"]},
            }
        },
    },
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, text=None, ids=("abcdefgh1", "abcdefgh2"), **fields):
    listed = [
        {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": each}}
        for call_id, each in zip(ids, arguments, strict=False)
    ]
    return said("assistant", text, tool_calls=listed, **fields)


def result(text, call_id="abcdefgh1"):
    return said("tool", text, tool_call_id=call_id)


SYSTEM, ASK, ANSWER, AGAIN = (said(*pair) for pair in [
    ("system", "RULES"), ("user", "QUESTION"), ("assistant", "ANSWER"), ("user", "AGAIN")
])  # fmt: skip
OSLO, ROME = {"city": "OSLO"}, {"city": "ROME", "days": 2}
LOOP = [calls(OSLO), result("RAIN")]
SECOND_LOOP = [calls(ROME, ids=["abcdefgh2"]), result("SUN", "abcdefgh2")]

PLAIN = {
    "one turn": [ASK],
    "several turns": [SYSTEM, ASK, ANSWER, AGAIN],
    "two first systems": [SYSTEM, said("system", "MANNERS"), ASK],
    "a later system": [SYSTEM, ASK, ANSWER, said("system", "PELICAN"), AGAIN],
    "a later system alone": [ASK, ANSWER, said("system", "PELICAN"), AGAIN],
    "a last system": [SYSTEM, ASK, said("system", "PELICAN")],
    "developers": [SYSTEM, said("developer", "MANNERS"), ASK, ANSWER, said("developer", "PELICAN"), AGAIN],
    "only a system": [SYSTEM],
    "two users": [ASK, AGAIN],
    "two assistants": [ASK, ANSWER, said("assistant", "POSTSCRIPT"), AGAIN],
    "a greeting first": [SYSTEM, ANSWER, ASK],
    "past reasoning": [ASK, said("assistant", "ANSWER", reasoning_content="hm"), AGAIN],
}
WITH_TOOLS = {
    "tools": [ASK],
    "tools and systems": PLAIN["a later system"],
    "a loop": [ASK, *LOOP],
    "a loop with a system": [SYSTEM, ASK, *LOOP],
    "two rounds": [SYSTEM, ASK, *LOOP, *SECOND_LOOP, ANSWER, AGAIN],
    "two calls": [ASK, calls(OSLO, ROME), result("SUN", "abcdefgh2"), result("RAIN")],
    "text before a call": [ASK, calls(OSLO, text="LOOKING"), result("RAIN")],
    "text before a past call": [ASK, calls(OSLO, text="LOOKING"), result("RAIN"), ANSWER, AGAIN],
    "reasoning and text": [ASK, calls(OSLO, text="LOOKING", reasoning_content="hm"), result("RAIN")],
    "a user after a result": [ASK, *LOOP, AGAIN],
    "a system in a loop": [ASK, calls(OSLO), said("system", "PELICAN"), result("RAIN")],
    "long ids": [ASK, calls(OSLO, ids=["call_0123456789abcdef"]), result("RAIN", "call_0123456789abcdef")],
    "arguments cut short": [ASK, calls('{"city": "OSLO'), result("RAIN")],
    "arguments in a list": [ASK, calls(["OSLO"]), result("RAIN")],
    "a result without its call": [result("RAIN"), ASK],
    "a call without its result": [ASK, calls(OSLO), AGAIN],
    "a call first": [*LOOP, ASK],
}
CONVERSATIONS = {name: (messages, []) for name, messages in PLAIN.items()}
CONVERSATIONS |= {name: (messages, [WEATHER, CLOCK]) for name, messages in WITH_TOOLS.items()}
CONVERSATIONS |= {"a loop without tools": ([ASK, *LOOP], []), "odd tools": ([ASK], ODD_TOOLS)}


def lost(text, *shown):
    return [word for word in re.findall("[A-Z]{3,}", json.dumps(shown)) if word not in text]
