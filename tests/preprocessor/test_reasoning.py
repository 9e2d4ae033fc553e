"""Where a prompt leaves the reasoning, and which limit counts."""

import pytest

from cleave.v1.job_pb2 import JobReasoning
from tests.preprocessor.asking import chat, message, user
from tests.reference.make_chats import SMOL3
from tests.tokenizers import CHATML

OPENING = CHATML + "<think>\n{{ start }}"


def continued(text):
    return chat(user("a"), message("assistant", text), continue_final_message=True)


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        (chat(user("a")), JobReasoning.UNOPENED),  # though the default system prompt names both markers
        (chat(user("<think>")), JobReasoning.UNOPENED),
        (chat(user("a"), message("assistant", "<think>left open"), user("b")), JobReasoning.UNOPENED),
        (chat(user("a"), message("assistant", "<think>left open")), JobReasoning.UNOPENED),
        (chat(user("<think>"), kwargs={"enable_thinking": False}), JobReasoning.CLOSED),
        (chat(message("system", "/no_think"), user("a")), JobReasoning.CLOSED),
        (continued("<think>\nLet me see"), JobReasoning.OPEN),
        (continued("<think>\nLet me see</think>It is"), JobReasoning.CLOSED),
        (chat(user("<think>"), message("assistant", "It is"), continue_final_message=True), JobReasoning.CLOSED),
        (chat(user("<think>"), message("assistant", ""), continue_final_message=True), JobReasoning.UNOPENED),
        (continued("Put the <think> tag"), JobReasoning.CLOSED),
        ("<think>a</think>b<|im_end|><|im_start|>assistant", JobReasoning.UNOPENED),
        ("<think>a</think>b\nUser: c\nAssistant:", JobReasoning.UNOPENED),
        ("no marker", JobReasoning.UNOPENED),
        ("<think>a</think>b<think>c", JobReasoning.OPEN),
        ("<think>a</think>b", JobReasoning.CLOSED),
        ([9906, 128002, 9906], JobReasoning.OPEN),
        ([9906, 14023, 771, 29], JobReasoning.OPEN),  # "<th", "ink", ">"
    ],
)
def test_state_comes_from_the_last_assistant_turn(published, prompt, state):
    reasoning = published(SMOL3).job(prompt).reasoning
    assert (reasoning.parser, reasoning.state) == ("think", state)


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("start", ["", "A thought that the template began"])
def test_template_opens_the_reasoning_whatever_the_user_typed(tiny, start, allowed):
    model = tiny(chat_template=OPENING, settings={"allow_special_tokens": allowed})
    assert model.job(chat(user("</think>"), kwargs={"start": start})).reasoning.state == JobReasoning.OPEN


@pytest.mark.parametrize(
    ("reasoning", "limit"),
    [
        ({}, None),
        ({"thinking_budget": 0}, 0),
        ({"thinking_budget": 20, "reasoning_max_tokens": 10}, 10),
        ({"thinking_budget": -1, "reasoning_max_tokens": 10}, 10),
        ({"thinking_budget": -5}, None),
        ({"reasoning_effort": "low", "thinking_budget": 5000}, 1024),
        ({"reasoning_effort": "high", "thinking_budget": 7}, 7),
        ({"reasoning_effort": "max"}, None),
        ({"reasoning_effort": "none"}, 0),
    ],
)
def test_the_smallest_limit_counts(published, reasoning, limit):
    made = published(SMOL3).job(chat(user("a")), reasoning=reasoning).reasoning
    assert (made.limit if made.HasField("limit") else None) == limit


@pytest.mark.parametrize("reasoning", [{"reasoning_effort": "none"}, {"enable_thinking": False}])
def test_thinking_is_turned_off_in_the_template(published, reasoning):
    prompt = chat(user("a"), kwargs={"enable_thinking": True})
    assert published(SMOL3).text(prompt, reasoning=reasoning).endswith("assistant\n<think>\n\n</think>\n")


def test_a_typed_marker_that_is_no_special_token_is_tokenized_as_published_and_opens_nothing(published):
    job = published(SMOL3).job(chat(message("system", "Be brief. /system_override"), user("<think>")))
    assert (128002 in job.token_ids, job.reasoning.state) == (True, JobReasoning.UNOPENED)


def test_budget_on_a_model_that_does_not_think_changes_nothing(smol2):
    assert smol2.job("<think>", reasoning={"thinking_budget": 3}) == smol2.job("<think>")


def test_an_answer_limit_of_zero_leaves_room_only_for_reasoning(published):
    fields = {"reasoning": {"response_max_tokens": 0}, "sampling": {"max_tokens": 9}}
    assert published(SMOL3).job("<think>", **fields).sampling.max_tokens == 9
    assert published(SMOL3).job("</think>", **fields).sampling.max_tokens == 0
