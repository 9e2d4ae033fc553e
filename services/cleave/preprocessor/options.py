"""Checks a request's sampling, reporting and pooling options against the model, and fills in their defaults."""

from collections.abc import Collection

from cleave.checkpoint.generation import GenerationDefaults
from cleave.checkpoint.source import Checkpoint
from cleave.errors import InvalidRequest
from cleave.preprocessor.documents import read_object
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Pooling, Reporting, Sampling, TokenIds

MAX_BAD_WORDS = 4096
MAX_BAD_WORD_CHARACTERS = 256
# Dividing by less would overflow, and the draw is greedy by then.
_GREEDY_BELOW = 1e-5


def check_range(param: str, value: float, low: float, high: float | None = None) -> None:
    if not (value >= low and (high is None or value <= high)):  # NaN fails both
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InvalidRequest(f"`{param}` must be {allowed}, not {value}.", param=param)


def check_token_ids(param: str, token_ids: Collection[int], vocab_size: int, advice: str = "") -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"`{param}` has the token id {token_id}, which is outside the vocabulary (0 to {vocab_size - 1})."
                + advice,
                param=param,
            )


def checked_sampling(given: Sampling, defaults: GenerationDefaults, vocab_size: int) -> Sampling:
    """Every optional field is set but `max_tokens`, whose default depends on the prompt."""
    sampling = Sampling(n=1, temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1, seed=0)
    published = Sampling(
        temperature=defaults.temperature,
        top_k=defaults.top_k,
        top_p=defaults.top_p,
        min_p=defaults.min_p,
        repetition_penalty=defaults.repetition_penalty,
    )
    sampling.MergeFrom(published)
    sampling.MergeFrom(given)

    check_range("n", sampling.n, 1)
    check_range("max_tokens", sampling.max_tokens, 0)
    check_range("min_tokens", sampling.min_tokens, 0)
    check_range("temperature", sampling.temperature, 0, 100)
    check_range("top_k", sampling.top_k, -1)
    check_range("top_p", sampling.top_p, 0, 1)
    check_range("min_p", sampling.min_p, 0, 1)
    check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    check_range("repetition_penalty", sampling.repetition_penalty, 0.01, 100)
    check_token_ids("logit_bias", sampling.logit_bias, vocab_size)
    for bias in sampling.logit_bias.values():
        check_range("logit_bias", bias, -100, 100)
    check_token_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    check_token_ids("bad_words_token_ids", sampling.bad_words_token_ids, vocab_size)
    sampling.ClearField("bad_words_token_ids")  # a job has them among its banned runs
    if "" in sampling.stop:
        raise InvalidRequest("stop cannot hold an empty string.", param="stop")
    read_object(sampling.logits_processors_args, "logits_processors_args")

    if sampling.temperature < _GREEDY_BELOW:
        sampling.temperature = 0
    if sampling.top_p == 0:  # OpenAI takes it, for the likeliest token alone
        sampling.top_k, sampling.top_p = 1, 1
    return sampling


def banned_runs(sampling: Sampling, tokenizer: Tokenizer) -> list[TokenIds]:
    """Each bad word's tokens, as it stands after a space and as it stands without one, and each bad token."""
    bad_words = sampling.bad_words
    if len(bad_words) > MAX_BAD_WORDS:
        raise InvalidRequest(f"bad_words may hold at most {MAX_BAD_WORDS} words.", param="bad_words")
    if not all(0 < len(word) <= MAX_BAD_WORD_CHARACTERS for word in bad_words):
        raise InvalidRequest(
            f"Each of bad_words must have from 1 to {MAX_BAD_WORD_CHARACTERS} characters.", param="bad_words"
        )
    words = (word.lstrip() or word for word in bad_words)
    forms = (form for word in words for form in (word, f" {word}"))
    runs = dict.fromkeys(tuple(tokenizer.encode_continuation(form)) for form in forms)
    runs |= {(token_id,): None for token_id in sampling.bad_words_token_ids}
    return [TokenIds(ids=run) for run in runs if run and max(run) < tokenizer.vocab_size]


def checked_reporting(given: Reporting, max_logprobs: int) -> Reporting:
    reporting = Reporting(include_logprobs_decode_token=True, skip_special_tokens=True)
    reporting.MergeFrom(given)
    check_range("logprobs", reporting.logprobs, 0, max_logprobs)
    check_range("prompt_logprobs", reporting.prompt_logprobs, 0, max_logprobs)
    return reporting


def checked_pooling(given: Pooling, checkpoint: Checkpoint) -> Pooling:
    if given.method not in Pooling.Method.values():
        raise InvalidRequest(f"There is no pooling method number {given.method}.", param="pooling")
    if given.HasField("dimensions"):
        check_range("dimensions", given.dimensions, 1, checkpoint.config.hidden_size)
    pooling = Pooling()
    pooling.CopyFrom(checkpoint.pooling)
    pooling.MergeFrom(given)
    return pooling
