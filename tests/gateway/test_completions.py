"""/v1/completions through OpenAI's SDK, against transformers' reply."""

from itertools import accumulate

import pytest

from tests.gateway.wire import FRANCE, FRANCE_IDS, PARIS, PARIS_IDS, PARIS_LOGPROBS, PARIS_PIECES


@pytest.fixture
def complete(cluster):
    def create(prompt=FRANCE, max_tokens=4, **fields):
        return cluster.client.completions.create(
            model=cluster.model, prompt=prompt, max_tokens=max_tokens, temperature=0, **fields
        )

    return create


@pytest.mark.parametrize("prompt", [FRANCE, [FRANCE], FRANCE_IDS, [FRANCE_IDS]], ids=str)
def test_every_form_of_a_prompt_gives_the_same_reply(complete, prompt):
    reply = complete(prompt, logprobs=0, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (PARIS, "length")
    assert (choice.prompt_token_ids, choice.completion_token_ids) == (FRANCE_IDS, PARIS_IDS)
    assert choice.logprobs.token_logprobs == pytest.approx(PARIS_LOGPROBS, abs=0.05)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 4, 9)


def test_choices_are_numbered_prompt_by_prompt(complete):
    prompts, expected = [FRANCE_IDS, FRANCE_IDS + PARIS_IDS[:1]], [" Paris.", " Paris.", ". Paris", ". Paris"]
    whole = complete(prompts, 2, n=2)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (11, 8)
    texts = {}
    for chunk in complete(prompts, 2, n=2, stream=True):
        texts[chunk.choices[0].index] = texts.get(chunk.choices[0].index, "") + chunk.choices[0].text
    assert list(texts.items()) == list(enumerate(expected))


def test_echo_scores_every_token_as_lm_eval_expects(complete):
    choice = complete(FRANCE_IDS + PARIS_IDS[:3], 1, echo=True, logprobs=1).choices[0]
    scores = choice.logprobs
    assert choice.text == FRANCE + PARIS
    assert scores.tokens == ["The", " capital", " of", " France", " is", *PARIS_PIECES]
    assert scores.text_offset == [0, *accumulate(map(len, scores.tokens[:-1]))]
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[5:] == pytest.approx(PARIS_LOGPROBS, abs=0.05)
    assert [max(top.values()) for top in scores.top_logprobs[5:]] == scores.token_logprobs[5:]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_can_be_scored_without_generating(complete, stream):
    reply = complete(FRANCE + " Paris", 0, echo=True, logprobs=0, stream=stream)
    (choice,) = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    assert (choice.text, choice.finish_reason, len(choice.logprobs.tokens)) == (FRANCE + " Paris", "length", 6)
    assert choice.logprobs.token_logprobs[-1] == pytest.approx(PARIS_LOGPROBS[0], abs=0.05)


def test_prompt_logprobs_have_vllm_s_shape(complete):
    choice = complete(FRANCE + " Paris", 1, extra_body={"prompt_logprobs": 1}).choices[0]
    first, *middle, last = choice.prompt_logprobs
    assert (choice.text, choice.logprobs, first) == (".", None, None)
    assert all(str(token) in entry for token, entry in zip(FRANCE_IDS[1:], middle, strict=True))
    logprob = pytest.approx(PARIS_LOGPROBS[0], abs=0.05)
    assert last == {str(PARIS_IDS[0]): {"logprob": logprob, "rank": 1, "decoded_token": " Paris"}}


def test_no_part_of_a_stop_string_is_streamed(complete):
    choices = [chunk.choices[0] for chunk in complete(stop="is. Pa", stream=True)]
    assert "".join(choice.text for choice in choices) == " Par"
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "is. Pa")


def test_stops_can_be_kept_or_given_as_ids(complete):
    assert complete(stop=["."], extra_body={"include_stop_str_in_output": True}).choices[0].text == " Paris."
    choice = complete(extra_body={"stop_token_ids": [PARIS_IDS[1]]}).choices[0]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", PARIS_IDS[1])


def test_bias_and_bad_words_change_the_reply(complete):
    assert complete(max_tokens=1, logit_bias={str(PARIS_IDS[1]): 100}).choices[0].text == "."
    assert complete(max_tokens=1, extra_body={"bad_words": ["Paris"]}).choices[0].text != " Paris"
