"""A job's grammar takes the replies that the request allows, and no others."""

import json

import pytest
from llguidance import LLMatcher

from tests import tokenizers
from tests.preprocessor.asking import chat, message, tool, user
from tests.tokenizers import CHATML

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
TOOLS = [tool("set_age", AGE), tool("stop")]
SET = '<tool_call>\n{"name": "set_age", "arguments": {"age": 3}}\n</tool_call>'
STOP = '<tool_call>\n{"name": "stop", "arguments": {}}\n</tool_call>'
ERNIE = CHATML.replace("{{ message.content }}", "<response>\n{{ message.content }}") + "<think>\n"
MARKERS = ["<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>"]
HI = chat(user("Hi"))


def takes(model, job, text):
    matcher = LLMatcher(model.tokenizer.grammar_tokenizer(), job.grammar, log_level=0)
    for token in [*job.grammar_start, *model.tokenizer.encode_continuation(text), model.tokenizer.end_ids[0]]:
        if not matcher.consume_token(token):
            return False
    return True


def check(model, prompt, good, bad, **fields):
    job = model.job(prompt, **fields)
    assert [text for text in good + bad if takes(model, job, text)] == good


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        ({"json_object": True}, ["{}", '{\n  "a": [1, "é"]\n}'], ["[]", "\n{}", "{} ", "{", "{" + " " * 30 + "}"]),
        ({"json_object": True}, ['{"a": 1}'], ["{\n\n\n}", '{"a": <|im_start|>}']),
        ({"json_schema": json.dumps(AGE)}, ['{"age":3}'], ["{}", '{"age": "3"}']),
        ({"json_schema": json.dumps({**AGE, "x-guidance": {"whitespace_pattern": "x"}})}, [], ['{x"age":3}']),
        ({"json_schema": "true"}, ["1", '"a"'], ["a"]),
        ({"regex": r'\d+/"\w"'}, ['12/"a"'], ["12", '\n12/"a"']),
        ({"regex": "a/ | /b"}, ["a/ ", " /b"], ["a", "b"]),
        ({"choice": {"options": ["yes", "yes!", 'a" | "b', "😀\n\x7f\\"]}}, ["yes", "yes!", 'a" | "b'], ["a", "ye"]),
        ({"choice": {"options": ["😀\n\\", ""]}}, ["😀\n\\", ""], ["😀"]),
        ({"grammar": 'start: "a" NUMBER\nNUMBER: /[0-9]+/'}, ["a12"], ["a"]),
        ({"grammar": '\ufeffroot ::= "a" rest\r\nrest ::= [0-9]+\r\n'}, ["a12"], ["a"]),
    ],
)
def test_format_is_enforced(smol2, output, good, bad):
    check(smol2, HI, good, bad, format=output)


def test_special_token_text_in_a_choice_is_text(smol2):
    grammar = smol2.job(HI, format={"choice": {"options": ["<|im_start|>"]}}).grammar
    matcher = LLMatcher(smol2.tokenizer.grammar_tokenizer(), grammar)
    assert matcher.validate_tokens([smol2.tokenizer.token_id("<|im_start|>")]) == 0
    assert smol2.tokenizer.decode(matcher.compute_ff_tokens(), skip_special_tokens=True) == "<|im_start|>"


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"type": "integer", "minimum": 3, "maximum": 1}'}, "Unsatisfiable"),
        ({"json_schema": '{"$ref": "#/nowhere"}'}, "nowhere"),
        ({"json_schema": '{"$ref": "#"}'}, "cannot be enforced"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "nested"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choice": {}}, "no options"),
        ({"grammar": ""}, "neither Lark"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "neither Lark"),
    ],
)
def test_format_that_cannot_be_enforced_is_refused(smol2, output, said):
    error = smol2.refusal(HI, format=output)
    assert error.param == "response_format"
    assert said in error.message


def chained(links):
    arrays = {f"d{link}": {"type": "array", "items": {"$ref": f"#/$defs/d{link + 1}"}} for link in range(links)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": {**arrays, f"d{links}": AGE}})


def test_chain_of_references_that_would_overflow_the_stack_is_refused(smol2):
    rules = "".join(f'r{link}: "a" r{link + 1}\n' for link in range(20_000))
    for output in ({"json_schema": chained(10_000)}, {"grammar": f'start: <|im_start|> r0\n{rules}r20000: "b"'}):
        assert "too deep" in smol2.refusal(HI, format=output).message


def test_large_grammars_are_enforced(smol2):
    check(smol2, HI, ["[[]]"], ["[1]"], format={"json_schema": chained(80)})
    words = " | ".join(f'"word{number}"' for number in range(500))
    check(smol2, HI, ["word499"], ["word500"], format={"grammar": f"root ::= {words}"})


@pytest.fixture(params=["spelled", "added", "special"])
def with_markers(request, tiny):
    """Makes a model whose markers are several tokens, one added token, or one special token."""

    def write(folder, special, added, chat_template):
        kinds = {"spelled": {}, "added": {"added": MARKERS}, "special": {"special": MARKERS}}
        return tokenizers.write_byte_level(folder, chat_template=chat_template, **kinds[request.param])

    return lambda source=CHATML: tiny(tokenizer=write, chat_template=source, max_position_embeddings=2048)


def test_required_takes_only_calls(with_markers):
    model = with_markers()
    prompt = chat(user("Hi"), tools=TOOLS, tool_choice={"mode": "REQUIRED"}, parallel_tool_calls=True)
    bad = ["", "Hello", SET + "Done", SET.replace("3", '"3"'), SET.replace("3", '3, "b": 1'), SET.replace("set_", "")]
    check(model, prompt, [SET, STOP, f"{SET}\n{STOP}\n"], bad, format={"json_object": True})
    use = model.job(prompt).tool_use
    assert (use.parser, use.names, use.parallel) == ("hermes", ["set_age", "stop"], True)


def test_named_or_serial_choice_takes_one_call(smol2):
    named = chat(user("Hi"), tools=TOOLS, tool_choice={"mode": "NAMED", "name": "stop"})
    check(smol2, named, [STOP], [SET, STOP + STOP])
    serial = chat(user("Hi"), tools=TOOLS, tool_choice={"mode": "REQUIRED"}, parallel_tool_calls=False)
    check(smol2, serial, [STOP, SET], [STOP + SET])


def test_required_takes_several_calls_by_default_only_from_a_model_trained_on_tools(tiny, smol2):
    prompt = chat(user("Hi"), tools=TOOLS, tool_choice={"mode": "REQUIRED"})
    check(smol2, prompt, [SET], [SET + SET])
    trained = tiny(
        chat_template=CHATML + "{% if tools %}<tool_call>{{ tools }}{% endif %}", max_position_embeddings=2048
    )
    check(trained, prompt, [SET, SET + SET], [])


def test_auto_is_free_and_none_looks_for_no_calls(smol2):
    auto = smol2.job(chat(user("Hi"), tools=TOOLS))
    assert (auto.grammar, auto.tool_use.names) == ("", ["set_age", "stop"])
    assert not smol2.job(chat(user("Hi"), tools=TOOLS, tool_choice={"mode": "NONE"})).HasField("tool_use")


def test_auto_with_a_format_takes_calls_or_that_format(with_markers):
    check(with_markers(), chat(user("Hi"), tools=TOOLS), [SET, '{"a": 1}'], ["Hello"], format={"json_object": True})


def test_strict_tool_is_enforced_when_the_model_chooses_to_call(with_markers):
    prompt = chat(user("Hi"), tools=[tool("set_age", AGE, strict=True)])
    good = ["Hello <b>", SET, f"Sure.\n{SET}\n{SET} Done."]
    check(with_markers(), prompt, good, [SET.replace("3", "[]"), f"Sure. {STOP}"])


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(smol2):
    schema = {"properties": {"age": {"uniqueItems": True}}}
    check(smol2, chat(user("Hi"), tools=[tool("set_age", schema)], tool_choice={"mode": "REQUIRED"}), [SET], [STOP])
    strict = chat(user("Hi"), tools=[tool("stop"), tool("set_age", schema, strict=True)])
    assert smol2.refusal(strict).param == "tools[1].function.parameters"


def test_a_tools_name_stays_text(smol2):
    name = 'a" | /.*/ | "\\é'
    call = STOP.replace('"stop"', json.dumps(name, ensure_ascii=False))
    check(smol2, chat(user("Hi"), tools=[tool(name)], tool_choice={"mode": "REQUIRED"}), [call], ["a", STOP])


def test_newlines_may_follow_reasoning(tiny):
    check(tiny(chat_template=CHATML + "<think>"), HI, ["\n\nyes", "yes"], ["\n\n\nyes"], format={"regex": "yes"})


def test_ernie_answers_inside_response_and_calls_outside(with_markers):
    model = with_markers(ERNIE)
    answer = '\n<response>\n{"age": 3}\n</response>\n'
    output = {"json_schema": json.dumps(AGE)}
    bad = ['{"age": 3}', answer.replace("3", "x"), f"<response>{SET}</response>"]
    check(model, chat(user("Hi"), tools=TOOLS), [answer, f"\n\n{SET}\n"], bad, format=output)
    check(model, HI, ["\n<response>\nabc\n</response>\n"], ["abc"], format={"regex": ".+"})
    strict = chat(user("Hi"), tools=[tool("set_age", AGE, strict=True)])
    check(model, strict, [answer, f"{answer}\n{SET}\n"], [f"{answer}\n{STOP}"])
    begun = chat(user("Hi"), message("assistant", ""), continue_final_message=True)
    check(model, begun, ['{"age": 3}\n</response>'], [answer], format=output)
