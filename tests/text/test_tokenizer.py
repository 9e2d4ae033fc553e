"""Each kind of tokenizer agrees with its own library, and knows its tokens' bytes."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer as Library

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from tests import tokenizers
from tests.checkpoints import tiny_checkpoint

WRITERS = {
    "byte-level": tokenizers.write_byte_level,
    "prepend": tokenizers.write_sentencepiece_style,
    "metaspace": partial(tokenizers.write_sentencepiece_style, metaspace=True),
    "bare": tokenizers.write_sentencepiece_model,
    "bare, spaced": partial(tokenizers.write_sentencepiece_model, leading_space=True),
}
WORDS = ["the", " fox", " ", "  ", "\n", "你好", "😀", "é", "<", "|"]
PLAIN = st.lists(st.sampled_from(WORDS)).map("".join)
MARKED = st.lists(st.sampled_from([*WORDS, "<s>", "<|im_end|>", "<think>"])).map("".join)


def load(folder):
    return load_tokenizer(open_checkpoint(Settings(model=str(folder), cache_dir=folder / "cache"), weights=False))


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folders = {
        kind: tiny_checkpoint("llama", tmp_path_factory.mktemp("t"), tokenizer=WRITERS[kind]) for kind in WRITERS
    }
    return {kind: (load(folder), folder) for kind, folder in folders.items()}


@pytest.mark.parametrize("kind", ["byte-level", "prepend", "metaspace"])
def test_cutting_around_added_tokens_agrees_with_the_tokenizers_library(kinds, kind):
    tokenizer, folder = kinds[kind]
    library = Library.from_file(str(folder / "tokenizer.json"))

    @given(MARKED)
    def check(text):
        library.encode_special_tokens = False
        assert tokenizer.encode(text, add_special_tokens=True, literal={-1}) == library.encode(text).ids
        library.encode_special_tokens = True
        assert tokenizer.encode(text, add_special_tokens=True, literal=range(len(text))) == library.encode(text).ids

    check()


@pytest.mark.parametrize("kind", ["bare", "bare, spaced"])
def test_bare_model_agrees_with_sentencepiece(kinds, kind):
    tokenizer, folder = kinds[kind]
    library = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    think = json.loads((folder / "added_tokens.json").read_text())["<think>"]

    @given(PLAIN, PLAIN)
    def check(first, second):
        assert tokenizer.encode(f"<s>{first}<think>{second}") == [
            1,
            *library.encode(first),
            think,
            *library.encode(second),
        ]
        assert tokenizer.decode(library.encode(first)) == library.decode(library.encode(first))

    check()


@pytest.mark.parametrize("kind", WRITERS)
@given(text=MARKED)
def test_continuations_bytes_are_the_texts_own(kinds, kind, text):
    tokenizer, _ = kinds[kind]
    plain = tokenizer.encode_continuation(text, literal=True)
    assert not tokenizer.special_ids.intersection(plain)
    for token_ids in (plain, tokenizer.encode_continuation(text)):
        assert b"".join(tokenizer.token_bytes[token] for token in token_ids) == text.encode()


@pytest.mark.parametrize("kind", WRITERS)
def test_tokenizer_knows_its_kind(kinds, kind):
    tokenizer, _ = kinds[kind]
    assert tokenizer.strips_leading_space == (kind not in ("byte-level", "bare"))
    assert (len(tokenizer.token_bytes), tokenizer.token_bytes[-1]) == (512, b"")
    assert tokenizer.token_id("<|im_end|>") in tokenizer.end_ids
    assert tokenizer.token_id("no such token") is None
    assert tokenizer.decode(tokenizer.encode_continuation("a<|im_end|><think>"), skip_special_tokens=True) == "a<think>"


@pytest.mark.parametrize("kind", WRITERS)
def test_grammar_forces_exactly_its_text(kinds, kind):
    tokenizer, _ = kinds[kind]
    forced = LLMatcher(tokenizer.grammar_tokenizer(), 'start: "the 😀</s>"').compute_ff_tokens()
    assert b"".join(tokenizer.token_bytes[token] for token in forced) == "the 😀</s>".encode()


def test_the_files_own_truncation_and_padding_are_off(tmp_path):
    path = tiny_checkpoint("llama", tmp_path) / "tokenizer.json"
    library = Library.from_file(str(path))
    expected = library.encode("The quick brown fox").ids
    library.enable_truncation(2)
    library.enable_padding(length=50)
    library.save(str(path))
    assert load(tmp_path).encode("The quick brown fox") == expected


@pytest.mark.parametrize(("content", "said"), [(None, "neither tokenizer.json"), ("{", "Cannot read the tokenizer")])
def test_missing_or_broken_file_is_named(tmp_path, content, said):
    path = tiny_checkpoint("llama", tmp_path) / "tokenizer.json"
    path.unlink()
    if content:
        path.write_text(content)
    with pytest.raises(StartupError, match=said):
        load(tmp_path)
