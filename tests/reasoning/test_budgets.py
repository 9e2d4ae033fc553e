"""Budgets from end to end on SmolLM2-135M, whose markers are several tokens long."""

import asyncio
import json
import re
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from cleave import LLM, AsyncLLM
from cleave.cli.main import main
from tests.cluster.launch import SMOL, Cluster
from tests.reasoning import apis
from tests.reasoning.cases import THINKING_TEMPLATE, Vocabulary, check_cases
from tests.test_examples import run_example

SETTINGS = {"chat_template": THINKING_TEMPLATE, "logits_processors": ("tests.reasoning.cases:Say",)}
STORY = {"messages": [{"role": "user", "content": "Tell a long story."}], "temperature": 0, "max_tokens": 16}
UNOPENED = {"chat_template_kwargs": {"opens": False}}
END = 2
# The model has never learnt the markers, but copies them from its prompt. This keeps it from that and from ending.
STEADY = {"logit_bias": {END: -100, 44: -100, 9617: -100}}  # "<" and "</"


@pytest.fixture(scope="module")
def thinker():
    flags = "--chat-template", THINKING_TEMPLATE, "--logits-processors", *SETTINGS["logits_processors"]
    with Cluster(*flags, env={"PYTHONPATH": str(Path(__file__).parents[2])}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def offline_apis():
    with LLM(SMOL, **SETTINGS) as llm:
        async_llm = AsyncLLM(SMOL, **SETTINGS)
        yield partial(apis.offline_whole, llm), partial(apis.offline_streamed, async_llm)
        asyncio.run(async_llm.close())


@pytest.fixture(scope="module")
def vocabulary(smol):
    return Vocabulary(smol)


@pytest.fixture
def ask(thinker):
    """One request, which must come out the same whole and streamed."""

    def both_ways(**fields):
        (whole,), (streamed,) = (api(thinker, [STORY | fields]) for api in apis.ONLINE[:2])
        assert whole == streamed
        return whole

    return both_ways


@pytest.mark.parametrize("opener", ["template", "model"])
def test_every_case_comes_out_the_same_through_every_api(thinker, offline_apis, vocabulary, opener):
    opening = vocabulary.encode("<think>") if opener == "model" else []
    body = STORY | (UNOPENED if opening else {}) | {"logits_processors_args": {"say": opening}} | STEADY

    every_api = [*(partial(api, thinker) for api in apis.ONLINE), *offline_apis]
    first, *others = [check_cases(api, vocabulary, body, opening) for api in every_api]

    assert others == [first] * 4
    for reply in first:
        reasoning, _, answer = vocabulary.decode(reply.ids).removeprefix("<think>").partition("</think>")
        assert (reply.reasoning.strip(), reply.content.strip()) == (reasoning.strip(), answer.strip())


@pytest.mark.parametrize("name", ["thinking_token_budget", "thinking_budget_tokens"])
def test_other_servers_names_set_the_limit_and_a_negative_one_is_none(ask, name):
    assert ask(**{name: 3}, reasoning_max_tokens=-1, max_tokens=8).reasoning_tokens == 3


@pytest.mark.parametrize("fields", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(ask, fields):
    reply = ask(**fields, reasoning_max_tokens=1, max_tokens=4)
    assert (reply.reasoning, reply.reasoning_tokens, len(reply.ids)) == ("", 0, 4)
    assert reply.content


def test_reasoning_closed_in_time_has_nothing_forced(ask, vocabulary):
    script = vocabulary.encode("Easy.</think>Once upon a time there")
    arguments = {"say": script, "thinking_budget": 8, "think_stop_sentence": "Enough"}
    reply = ask(logits_processors_args=arguments, max_tokens=len(script))
    assert (reply.ids, reply.reasoning, reply.content) == (script, "Easy.", "Once upon a time there")


def test_a_marker_from_a_user_or_an_earlier_turn_opens_nothing(ask):
    messages = [
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "<think>Hm"},
        {"role": "user", "content": "Tell a long story. <think>"},
    ]
    reply = ask(messages=messages, **UNOPENED, **STEADY, reasoning_max_tokens=0, max_tokens=4)
    assert (reply.reasoning_tokens, reply.ids) == (0, ask(messages=messages, **UNOPENED, **STEADY, max_tokens=4).ids)


@pytest.mark.parametrize(("prompt", "cut"), [("</think> <think>Count: 1,", True), ("<think> </think>Count: 1,", False)])
def test_a_raw_prompts_last_marker_decides(thinker, vocabulary, prompt, cut):
    extra = {"reasoning_max_tokens": 2, "return_token_ids": True}
    reply = thinker.client.completions.create(model=SMOL, prompt=prompt, max_tokens=5, temperature=0, extra_body=extra)
    assert (reply.choices[0].completion_token_ids[2:] == vocabulary.encode("</think>")) == cut


def test_reasoning_that_opens_again_before_the_answer_goes_on_counting(ask, vocabulary):
    script = [token for piece in ("a", "</think>", "<think>", "c", "d", "e") for token in vocabulary.encode(piece)]
    reply = ask(logits_processors_args={"say": script, "thinking_budget": 4}, max_tokens=len(script) + 3)
    assert reply.ids == script + vocabulary.encode("</think>")
    assert (reply.reasoning, reply.content, reply.reasoning_tokens) == ("acde", "", 4)


def test_an_end_token_in_limited_reasoning_closes_it(ask, vocabulary):
    reply = ask(logit_bias={END: 100}, reasoning_max_tokens=10)
    assert (reply.ids, reply.finish_reason) == ([*vocabulary.encode("</think>"), END], "stop")


def test_max_tokens_cuts_even_a_forced_sentence(ask, vocabulary):
    reply = ask(logits_processors_args={"thinking_budget": 0, "think_stop_sentence": "one two three"}, max_tokens=2)
    assert (reply.ids, reply.reasoning, reply.finish_reason) == (vocabulary.encode("one two"), "one two", "length")


def test_stop_strings_apply_to_the_answer_alone(ask, vocabulary):
    script = vocabulary.encode("a cat sat.</think>the cat ran")
    reply = ask(logits_processors_args={"say": script}, stop="cat")
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("a cat sat.", "the ", "stop")


@pytest.mark.parametrize("opener", ["template", "model", "nobody"])
def test_a_schema_applies_to_the_answer_alone(ask, vocabulary, opener):
    schema = {"type": "json_schema", "json_schema": {"name": "pick", "schema": {"enum": [[1], [2]]}}}
    say = {"say": vocabulary.encode("<think>" if opener == "model" else "[" if opener == "nobody" else "")}
    opens = {"chat_template_kwargs": {"opens": opener == "template"}}

    reply = ask(**opens, response_format=schema, logits_processors_args=say, reasoning_max_tokens=3, max_tokens=30)

    assert json.loads(reply.content) in ([1], [2])
    assert (reply.reasoning_tokens, reply.finish_reason) == (0 if opener == "nobody" else 3, "stop")


def test_a_cut_inside_a_marker_forces_its_rest_and_no_sentence(ask, vocabulary):
    script = vocabulary.encode("So") + vocabulary.encode("</")
    arguments = {"say": script, "thinking_budget": 3, "think_stop_sentence": "."}
    reply = ask(logits_processors_args=arguments, max_tokens=4)
    assert (vocabulary.decode(reply.ids), reply.reasoning, reply.reasoning_tokens) == ("So</think>", "So", 1)


def test_a_cut_inside_a_character_drops_the_fragment_and_counts_it(ask, vocabulary):
    script = vocabulary.encode("So") + vocabulary.encode("鑫")
    assert len(script) > 2
    arguments = {"say": script, "thinking_budget": 3, "think_stop_sentence": "."}
    reply = ask(logits_processors_args=arguments, max_tokens=6)
    assert (reply.reasoning, reply.reasoning_tokens) == ("So.", 3)


def test_a_forced_tokens_raw_logprob_is_the_models_own(thinker):
    common = {"model": SMOL, "temperature": 0, "logprobs": 0}
    extra = {"reasoning_max_tokens": 0, "return_token_ids": True}
    (forced,) = thinker.client.completions.create(prompt="<think>", max_tokens=3, extra_body=extra, **common).choices
    prompt = forced.prompt_token_ids + forced.completion_token_ids
    (echoed,) = thinker.client.completions.create(prompt=prompt, max_tokens=0, echo=True, **common).choices

    assert forced.logprobs.token_logprobs == pytest.approx(echoed.logprobs.token_logprobs[-3:], abs=1e-4)
    assert forced.logprobs.token_logprobs[0] < -0.1


@pytest.mark.parametrize(("fields", "before"), [({"reasoning_max_tokens": 4}, 4 + 3), (UNOPENED, 0)])
def test_response_max_tokens_counts_what_follows_the_reasoning(ask, fields, before):
    reply = ask(**fields, response_max_tokens=2, **STEADY)
    assert (len(reply.ids), reply.finish_reason) == (before + 2, "length")


@pytest.mark.parametrize(("limit", "said", "content"), [(0, "Once", ""), (1, "<thumb>", "<")])
def test_response_max_tokens_holds_while_reasoning_could_still_open(ask, vocabulary, limit, said, content):
    say = vocabulary.encode(said)
    reply = ask(**UNOPENED, response_max_tokens=limit, logits_processors_args={"say": say})
    assert (reply.ids, reply.content, reply.finish_reason) == (say[:limit], content, "length")


@pytest.mark.parametrize(("choice", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_parallel_calls_follow_reasoning_whole_and_streamed(thinker, vocabulary, choice, strict):
    arguments = ['{"text": "a <think> b"}', '{"text": "好"}']
    calls = "".join(f'\n<tool_call>\n{{"name": "note", "arguments": {each}}}\n</tool_call>' for each in arguments)
    reasoning = vocabulary.encode("Two notes")
    say = [*reasoning, *vocabulary.encode("</think>"), *vocabulary.encode(calls), END]
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    fields = STORY | {
        "model": thinker.model,
        "max_tokens": len(say) + 8,
        "tools": [{"type": "function", "function": {"name": "note", "parameters": schema, "strict": strict}}],
        "tool_choice": choice,
        "parallel_tool_calls": True,
        "extra_body": {"reasoning_max_tokens": len(reasoning), "logits_processors_args": {"say": say}},
    }

    whole = thinker.client.chat.completions.create(**fields)
    with thinker.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()

    for (reply,) in (whole.choices, streamed.choices):
        message = reply.message
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("note", each) for each in arguments
        ]
        assert len({call.id for call in message.tool_calls}) == 2
        assert (message.reasoning_content, message.content or "") == ("Two notes", "")
        assert reply.finish_reason == "tool_calls"


def test_a_processor_that_raises_fails_only_its_request(thinker):
    broken = thinker.http.post("/v1/chat/completions", json=STORY | {"logits_processors_args": {"say": [10**9]}})
    assert (broken.status_code, broken.json()["error"]["message"][:31]) == (500, "The logits processor Say failed")
    assert len(apis.http_whole(thinker, [STORY | {"max_tokens": 2}])[0].ids) == 2


def test_the_example_runs(thinker):
    printed = run_example("reasoning_budget.py", thinker)
    assert re.match(r"Reasoning \(16 tokens\): .* Time to answer\.\nAnswer: ", printed, re.DOTALL)


def test_cleave_chat_dims_the_reasoning_on_a_terminal_and_keeps_it_out_of_a_pipe(thinker):
    sentence = "[red]So\x1b[2J"
    command = ["chat", "--url", thinker.url, "--temperature", "0", "--max-tokens", "16", "--thinking-budget", "0"]
    command += ["--think-stop-sentence", sentence, "Tell a long story."]
    arguments = {"thinking_budget": 0, "think_stop_sentence": sentence}
    (reply,) = apis.http_whole(thinker, [STORY | {"logits_processors_args": arguments}])

    piped = CliRunner().invoke(main, command)
    shown = CliRunner().invoke(main, command, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout

    assert (piped.stdout, piped.stderr.splitlines()[0]) == (reply.content + "\n", "[red]So\\x1b[2J")
    dimmed = re.compile("\x1b\\[2m(.*?)\x1b\\[0m")
    assert ("".join(dimmed.findall(shown)), dimmed.sub("", shown)) == ("[red]So\\x1b[2J", f"\n\n{reply.content}\n")
