"""Requests are checked against the model, and become whole jobs."""

import json
from math import inf, nan

import pytest

from cleave.errors import InvalidRequest
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import DetokenizeRequest, Pooling, Sampling
from tests.preprocessor.asking import chat, message, request, tool, user
from tests.reference.make_chats import MINILM

VOCAB, CONTEXT = 49152, 8192  # SmolLM2's
HELLO, SPACE_HELLO, WORLD = 19556, 38699, 905
CLS, SEP = 101, 102  # MiniLM's


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "n": [0, -1],
        "max_tokens": [-1],
        "min_tokens": [-1, CONTEXT],
        "temperature": [-0.1, nan, inf],
        "top_k": [-2],
        "top_p": [-0.1, 1.1, nan],
        "min_p": [-0.1, 1.1, nan],
        "presence_penalty": [2.1, nan],
        "frequency_penalty": [-2.1, -inf],
        "repetition_penalty": [0, nan, inf],
        "logit_bias": [{VOCAB: 1}, {-1: 1}, {5: 101}, {5: nan}],
        "stop_token_ids": [[VOCAB], [3, -1]],
        "stop": [["a", ""]],
        "bad_words": [[""], ["a" * 257]],
        "logits_processors_args": ["{", "[]"],
    }.items(),
)
def test_bad_sampling_is_refused_by_name(smol2, field, values):
    for value in values:
        assert smol2.refusal("Hello", sampling={field: value}).param == field


@pytest.mark.parametrize(
    ("prompts", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([{}], {}, "prompt"),
        (["a", ""], {}, "prompt"),
        ([[]], {}, "prompt"),
        ([[1, VOCAB]], {}, "prompt"),
        ([[-1]], {}, "prompt"),
        ([""], {"pool": True}, "input"),
        ([chat()], {}, "messages"),
        ([chat(user("a"), message("wizard", "b"))], {}, "messages[1].role"),
        ([chat(user({"image_url": "data:image/png;base64,AA=="}))], {}, "messages"),
        ([chat(user("a"), kwargs={"messages": []})], {}, "chat_template_kwargs"),
        ([chat(user("a"), kwargs={"eos_token": "x"})], {}, "chat_template_kwargs"),
        ([chat(user("a"), kwargs={"x": "\ud800"})], {}, "chat_template_kwargs"),
        ([chat(user("a"), chat_template_kwargs='{"x":' * 65 + "1" + "}" * 65)], {}, "chat_template_kwargs"),
        ([chat(user("a"), continue_final_message=True, add_generation_prompt=True)], {}, "continue_final_message"),
        ([chat(user("a"), tools=[tool("f"), tool("f")])], {}, "tools[1].function.name"),
        ([chat(user("a"), tools=[tool("f", [])])], {}, "tools[0].function.parameters"),
        ([chat(user("a"), tool_choice={"mode": "REQUIRED"})], {}, "tool_choice"),
        ([chat(user("a"), tools=[tool("f")], tool_choice={"mode": "NAMED", "name": "g"})], {}, "tool_choice"),
        ([chat(user("a"), tool_choice={"mode": 9})], {}, "tool_choice"),
        (["a"], {"sampling": {"min_tokens": 5, "max_tokens": 4}}, "min_tokens"),
        (["a"], {"reporting": {"logprobs": 21}}, "logprobs"),
        (["a"], {"reporting": {"prompt_logprobs": -1}}, "prompt_logprobs"),
        (["a"], {"reasoning": {"reasoning_effort": "some"}}, "reasoning_effort"),
        (["a"], {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (["a"], {"truncate_prompt_tokens": CONTEXT + 1}, "truncate_prompt_tokens"),
        (["a"], {"pool": True, "pooling": {"dimensions": 577}}, "dimensions"),
        (["a"], {"pool": True, "pooling": {"dimensions": 0}}, "dimensions"),
        (["a"], {"pool": True, "pooling": {"method": 9}}, "pooling"),
    ],
)
def test_bad_request_is_refused_by_name(smol2, prompts, fields, param):
    error = smol2.refusal(*prompts, **fields)
    assert (error.status, error.param) == (400, param)


def test_each_prompt_becomes_a_whole_job(smol2):
    fields = {"priority": -2, "cache_salt": "s", "reporting": {"echo": True}, "sampling": {"n": 3, "seed": 7}}
    first, second = smol2.jobs("Hello world", [HELLO] * 33, **fields)
    assert (first.token_ids, first.prompt_text, first.continues_text) == ([HELLO, WORLD], "Hello world", True)
    assert first.sampling == Sampling(
        n=3, max_tokens=CONTEXT - 2, temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, seed=7
    )
    assert first.reporting.skip_special_tokens and first.reporting.include_logprobs_decode_token
    assert (second.request_id, second.prompt_index, second.priority, second.cache_salt) == ("r1", 1, -2, "s")
    assert (second.prompt_text, len(second.block_hashes), second.end_token_ids) == ("Hello" * 33, 2, [2])
    assert not smol2.job(chat(user("a"))).continues_text


def test_the_models_defaults_apply_until_the_request_says_otherwise(tiny):
    published = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25, "eos_token_id": [2, 7]}
    job = tiny(files={"generation_config.json": json.dumps(published)}).job("a", sampling={"top_k": 0})
    sampling = job.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.5, 0, 0.75, 1.25)
    assert job.end_token_ids == [2, 7, 4]


def test_vanishing_temperature_and_top_p_mean_greedy(smol2):
    assert smol2.job("a", sampling={"temperature": 1e-300}).sampling.temperature == 0
    assert smol2.job("a", sampling={"top_p": 0}).sampling.top_k == 1


def test_bad_word_is_banned_with_and_without_a_space(smol2):
    banned = smol2.job("a", sampling={"bad_words": [" Hello world"]}).banned
    assert [list(run.ids) for run in banned] == [[HELLO, WORLD], [SPACE_HELLO, WORLD]]


@pytest.mark.parametrize(("length", "reply"), [(CONTEXT - 10, 10), (CONTEXT, 0)])
def test_the_context_can_be_filled_exactly(smol2, length, reply):
    assert smol2.job([HELLO] * length, sampling={"max_tokens": reply}).sampling.max_tokens == reply


@pytest.mark.parametrize(("length", "reply"), [(CONTEXT - 10, 11), (CONTEXT, None), (CONTEXT + 1, 0), (1, 2**31 - 1)])
def test_one_token_past_the_context_is_refused_in_openais_words(smol2, length, reply):
    error = smol2.refusal([HELLO] * length, sampling={"max_tokens": reply})
    assert error.code == "context_length_exceeded"
    assert error.message.startswith(f"This model's maximum context length is {CONTEXT} tokens")


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **how: lengths.append(len(text)) or encode(self, text, **how)
    )
    return lengths


@pytest.mark.parametrize("words", [100_000, 3_000_000])
@pytest.mark.parametrize("wrap", [str, lambda text: chat(user(text))])
def test_text_far_past_the_context_is_refused_unread(smol2, tokenized, wrap, words):
    assert smol2.refusal(wrap("word " * words)).code == "context_length_exceeded"
    assert sum(tokenized) < 10 * CONTEXT


def test_a_chat_too_long_to_guard_is_refused_even_with_truncation(smol2):
    assert "too many to truncate" in smol2.refusal(chat(user("<s>" * 2_000_000)), truncate_prompt_tokens=9).message


def test_text_of_long_tokens_that_fits_is_taken_whole(smol2):
    assert len(smol2.ids(" international" * 8000)) == 8000


def test_truncation_keeps_the_end_of_a_prompt(smol2, tokenized):
    assert smol2.ids("a " * 1_000_000 + "Hello world", truncate_prompt_tokens=2) == [SPACE_HELLO, WORLD]
    assert sum(tokenized) < 10_000
    assert smol2.ids([1, 2, 3], truncate_prompt_tokens=2) == [2, 3]
    assert len(smol2.ids([1] * 9000, truncate_prompt_tokens=-1, sampling={"max_tokens": 92})) == CONTEXT - 92


def test_embedder_takes_its_own_pooling_and_length(published):
    model = published(MINILM)
    assert model.job("a", pool=True).pooling == Pooling(method=Pooling.MEAN, normalize=True)
    asked = Pooling(method=Pooling.CLS, dimensions=8, normalize=False)
    assert model.job("a", pool=True, pooling=asked).pooling == asked
    assert len(model.ids("a " * 254, pool=True)) == 256
    assert model.refusal("a " * 255, pool=True).code == "context_length_exceeded"
    assert model.ids("hello world " * 900, pool=True, truncate_prompt_tokens=4) == [CLS, 7592, 2088, SEP]
    assert model.refusal("a").param == "model"


def test_tokenize_gives_the_prompts_tokens_even_past_the_context(smol2):
    prompt = chat(user("a"))
    response = smol2.preprocessor.tokenize(request("Hello world", "", " world" * 9000, prompt))
    assert [list(tokens.ids) for tokens in response.prompts] == [[HELLO, WORLD], [], [WORLD] * 9000, smol2.ids(prompt)]
    assert (response.prompts[0].tokens, response.max_model_len) == (["Hello", "Ġworld"], CONTEXT)


def test_detokenize_takes_only_the_vocabulary(smol2):
    assert smol2.preprocessor.detokenize(DetokenizeRequest(tokens=[HELLO, 2])).text == "Hello<|im_end|>"
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        smol2.preprocessor.detokenize(DetokenizeRequest(tokens=[VOCAB]))


def test_tokenizer_info_tells_the_publishers_settings(smol2):
    info = smol2.preprocessor.tokenizer_info()
    assert (info.tokenizer_class, info.vocab_size) == ("GPT2Tokenizer", VOCAB)
    assert info.special_tokens["eos_token"] == "<|im_end|>"
    assert "named SmolLM" in info.chat_template
