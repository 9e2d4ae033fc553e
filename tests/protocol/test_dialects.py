"""Each client's way of saying a thing makes the same typed request as the plain chat that says it."""

import json

import pytest

from cleave.errors import InvalidRequest
from cleave.protocol.anthropic.body import MessagesBody
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.replies.arguments import read_arguments
from cleave.protocol.responses.body import ResponseBody
from cleave.protocol.tokens.body import TokenizeBody
from tests.gateway.wire import HELLO

SCHEMA = {"type": "object", "required": ["zebra"]}


def request(kind, **fields):
    return kind.parse({"input" if kind is ResponseBody else "messages": HELLO} | fields).to_request()


def chat(kind, **fields):
    return request(kind, **fields).prompts[0].chat


def refusal(kind, **fields):
    with pytest.raises(InvalidRequest) as raised:
        request(kind, **fields)
    return raised.value


def text(words, **more):
    return {"type": "text", "text": words, **more}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "response_format.value"),
        ({"response_format": {"type": "json_object", "properties": {"zebra": {}}}}, "response_format.properties"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs.json_schema"),
        ({"format": SCHEMA}, "format"),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "text.format"),
        ({"regex": "a+"}, "regex"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
    ],
)
def test_a_constraint_in_a_place_that_is_not_read_is_refused(fields, param):
    assert refusal(ChatBody, **fields).param == param


def test_an_empty_list_of_parameters_is_none():
    listed, bare = ([{"function": {"name": "a", **more}}] for more in ({"parameters": []}, {}))
    assert chat(ChatBody, tools=listed) == chat(ChatBody, tools=bare)


def test_arguments_that_are_no_json_are_kept_as_text():
    assert read_arguments("{'a': True}") == {"arguments": "{'a': True}"}
    assert [read_arguments(text) for text in ("", '{"a": "b')] == [{}, {"a": "b"}]


def test_anthropics_blocks_become_the_chats_messages():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rome"}}
    use = {"type": "tool_use", "id": "1", "name": "see", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("No."), image], "is_error": True}
    given = [
        {"role": "user", "content": [document, {"type": "image", "source": {"type": "url", "url": "u"}}]},
        {"role": "system", "content": "Later."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("So."), use]},
        {"role": "user", "content": [text("And?"), result]},
        {"role": "assistant", "content": "It is"},
    ]
    system = [text("x-anthropic-billing-header: cc_version=1;"), text("Be brief.", cache_control={"type": "ephemeral"})]
    calls = [{"id": "1", "function": {"name": "see", "arguments": {"a": 1}}}]
    shown = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [text("Notes"), text("Rome"), {"type": "image_url", "image_url": "u"}]},
        {"role": "system", "content": "Later."},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": [text("Error:"), text("No."), shown]},
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "It is"},
    ]
    assert chat(MessagesBody, messages=given, system=system) == chat(
        ChatBody, messages=plain, continue_final_message=True
    )


def test_a_deferred_tool_is_offered_once_the_conversation_names_it():
    tools = [{"name": "search"}, *({"name": name, "defer_loading": True} for name in "abc")]
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "a"}]}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "d"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]

    def offered(kind, **fields):
        return [tool.name for tool in chat(kind, **fields).tools]

    assert offered(MessagesBody, tools=tools) == ["search"]
    later = [{"role": "user", "content": [found]}, {"role": "system", "content": changes}]
    assert offered(MessagesBody, tools=tools, messages=later) == ["a", "b", "d"]
    assert offered(MessagesBody, tools=[*tools, {"type": "tool_search_tool_bm25_20251119"}]) == ["search", *"abc"]

    deferred = {"type": "function", "name": "a", "defer_loading": True}
    search = {"type": "tool_search", "execution": "client"}
    assert offered(ResponseBody, tools=[deferred, search]) == ["tool_search"]
    assert offered(ResponseBody, tools=[deferred, {"type": "tool_search"}]) == ["a"]
    added = [{"type": "additional_tools", "role": "developer", "tools": [deferred]}, {"type": "web_search_call"}]
    assert offered(ResponseBody, tools=[deferred, search], input=added + HELLO) == ["a", "tool_search"]


@pytest.mark.parametrize(
    ("kind", "choice"),
    [
        (MessagesBody, {"type": "any"}),
        (MessagesBody, {"type": "tool", "name": "web_search"}),
        (ResponseBody, "required"),
        (ResponseBody, {"type": "web_search"}),
        (ResponseBody, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_demanded(kind, choice):
    tools = [{"type": "web_search", "name": "web_search"}]
    assert not chat(kind, tools=tools).tools
    error = refusal(kind, tools=tools, tool_choice=choice)
    assert (error.param, "hosted" in error.message) == ("tool_choice", True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"name": "a"}]}, "tools[0].type"),
        ({"tools": [{"type": "custom", "name": "a"}] * 2}, "tools"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    ],
)
def test_a_responses_bad_tool_is_named(fields, param):
    assert refusal(ResponseBody, **fields).param == param


def test_namespaces_do_not_lift_the_limit_on_tools():
    functions = [{"type": "function", "name": f"f{number}"} for number in range(600)]
    error = refusal(ResponseBody, tools=[{"type": "namespace", "name": name, "tools": functions} for name in "ab"])
    assert "limit of 1024" in error.message


@pytest.mark.parametrize(
    "given",
    [
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_object", "json_schema": {"schema": SCHEMA}},
        {"type": "json_schema", "name": "a", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": json.dumps(SCHEMA)}},
        {"type": "json_schema", "json_schema": SCHEMA},
        {"type": "text", "schema": SCHEMA},
    ],
)
def test_a_schema_is_enforced_wherever_it_is(given):
    for made in (request(ChatBody, response_format=given), request(ResponseBody, text={"format": given})):
        assert json.loads(made.format.json_schema) == SCHEMA


@pytest.mark.parametrize("value", [{"a": 1}, [1], 1, 1.5, True])
def test_past_arguments_may_be_any_value(value):
    called = {"name": "act", "arguments": value}
    use = {"type": "tool_use", "id": "1", "name": "act", "input": value}
    for made in (
        chat(ChatBody, messages=[{"role": "assistant", "tool_calls": [{"function": called}]}]),
        chat(ResponseBody, input=[{"type": "function_call", "call_id": "1", **called}]),
        chat(MessagesBody, messages=[{"role": "assistant", "content": [use]}]),
    ):
        assert made.messages[0].tool_calls[0].arguments == json.dumps(value, separators=(",", ":"))


def test_a_schema_under_another_name_is_refused():
    error = refusal(ChatBody, response_format={"type": "json_schema", "json_schema": {"parameters": SCHEMA}})
    assert error.param == "response_format.json_schema.schema"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [text("H"), text("m.")]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_the_turns_reasoning(part):
    plain = chat(ChatBody, messages=[{"role": "assistant", "content": "So.", "reasoning_content": "Hm."}])
    assert chat(ChatBody, messages=[{"role": "assistant", "content": [part, text("So.")]}]) == plain


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"metadata": {"enable_thinking": False}}, False),
        ({"metadata": {"enable_thinking": "True"}}, True),
        ({"metadata": {"enable_thinking": False}, "enable_thinking": True}, True),
        ({"metadata": {"enable_thinking": False}, "chat_template_kwargs": {"enable_thinking": True}}, None),
        ({"metadata": {"top_k": "a label"}}, None),
        ({"options": {"thinking_mode": "close"}}, False),
        ({"chat_template_kwargs": {"options": {"thinking_mode": "open"}}}, True),
        ({"chat_template_kwargs": {"options": {"thinking_mode": "auto"}}}, None),
    ],
)
@pytest.mark.parametrize("kind", [ChatBody, TokenizeBody])
def test_fastdeploys_switches_for_thinking(kind, fields, thinks):
    reasoning = request(kind, **fields).reasoning
    assert (reasoning.enable_thinking if reasoning.HasField("enable_thinking") else None) is thinks


@pytest.mark.parametrize(
    ("fields", "plain"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True, "thinking_token_budget": 9}),
        ({"reasoning": {"max_tokens": 9}, "thinking_token_budget": 20}, {"thinking_token_budget": 9}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": False, "seed": 4.0}, {"enable_thinking": False, "seed": 4}),
        ({"thinking": {"type": "disabled"}, "enable_thinking": True}, {"enable_thinking": True}),
    ],
)
def test_a_chat_s_thinking_and_reasoning_objects_are_read(fields, plain):
    assert request(ChatBody, **fields) == request(ChatBody, **plain)
