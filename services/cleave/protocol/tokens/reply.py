"""Replies to POST /tokenize, POST /detokenize and GET /tokenizer_info."""

from typing_extensions import TypedDict

from cleave.v1.inference_pb2 import TokenizerInfo


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


# `tokenizer_class`, `chat_template`, `vocab_size`, `model_max_length`, and each special token by its role.
TokenizerFacts = dict[str, str | int | None]


def tokenizer_facts(info: TokenizerInfo) -> TokenizerFacts:
    return {
        **info.special_tokens,
        "tokenizer_class": info.tokenizer_class,
        "chat_template": info.chat_template or None,
        "vocab_size": info.vocab_size,
        "model_max_length": info.max_model_len,
    }
