"""The model's tokenizer: text to token ids, and each id's bytes."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import llguidance

from cleave.checkpoint.selection import tokenizer_file
from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.text.tokenizer_json import JsonVocabulary
from cleave.text.tokenizer_model import SentencePieceVocabulary
from cleave.text.vocabulary import AddedToken, Vocabulary

_CONTROL = re.compile(r"<[|｜].+[|｜]>")


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self, vocabulary: Vocabulary, vocab_size: int, named_tokens: Mapping[str, str], end_ids: Sequence[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._added = {token.text: token for token in vocabulary.added}
        self._added_pattern = _any_of(list(self._added))
        self.vocab_size = vocab_size
        self.named_tokens = named_tokens  # by role: "bos_token", "eos_token" and so on
        self.special_ids = frozenset(token.id for token in vocabulary.added if token.special)
        self.special_texts = frozenset(token.text for token in vocabulary.added if token.special)
        # The tokens that no user's text may become: DeepSeek does not call <｜User｜> special.
        self._control_texts = self.special_texts | set(filter(_CONTROL.fullmatch, self._added))
        # The signs that they begin with, such as "<".
        self.control_initials = frozenset(text[0] for text in self._control_texts if not text[0].isalnum())
        self.prefix_ids, self.suffix_ids = vocabulary.prefix_ids, vocabulary.suffix_ids
        # Whether decoding drops the space that a text's first token begins with.
        self.strips_leading_space = vocabulary.leading_space
        self._unknown_id = self.token_id(named_tokens.get("unk_token", "<unk>"))
        own_end = self.token_id(named_tokens.get("eos_token", ""))
        self.end_ids = tuple(dict.fromkeys([*end_ids, *([] if own_end is None else [own_end])]))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each of the model's ids stands for: an added token is its text, and an id of padding is empty."""
        spellings = map(self._vocabulary.spelling, range(self.vocab_size))
        table = [self._vocabulary.raw_bytes(spelling) if spelling else b"" for spelling in spellings]
        for token in self._vocabulary.added:
            if token.id < self.vocab_size:
                table[token.id] = token.text.encode()
        return table

    def token_id(self, text: str) -> int | None:
        """The id of the token that the vocabulary spells this way."""
        return self._vocabulary.token_id(text)

    def spelling(self, token_id: int) -> str:
        return self._vocabulary.spelling(token_id) or ""

    def encode(self, text: str, *, add_special_tokens: bool = False, literal: Container[int] = ()) -> list[int]:
        """A special token's text becomes that token, unless it begins at one of the `literal` places."""
        token_ids = None if literal else self._vocabulary.encode(text)
        if token_ids is None:
            token_ids = self._encode_around_added(text, literal, leading_space=True)
        return [*self.prefix_ids, *token_ids, *self.suffix_ids] if add_special_tokens else token_ids

    def encode_continuation(self, text: str, *, literal: bool = False) -> list[int]:
        """Text that carries on other text, so it gets no leading space. `literal` keeps special-token text as text."""
        places = {found.start() for found in self.find_special(text)} if literal else ()
        return self._encode_around_added(text, places, leading_space=False)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        kept = [token for token in token_ids if token not in self.special_ids] if skip_special_tokens else token_ids
        if (text := self._vocabulary.decode(kept)) is not None:
            return text
        text = b"".join(self.token_bytes[token] for token in kept).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text

    def find_special(self, text: str) -> Iterator[re.Match[str]]:
        """Each special token's text that `encode` would read as the token."""
        return (match for match in self._added_pattern.finditer(text) if match[0] in self.special_texts)

    def find_control(self, text: str) -> Iterator[re.Match[str]]:
        """The same, and those that are only shaped like special tokens."""
        return (match for match in self._added_pattern.finditer(text) if match[0] in self._control_texts)

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        """The vocabulary as llguidance sees it. No text in a grammar matches a special token: `<[id]>` does."""
        return self._grammar_tokenizer

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        special = [token for token in self.special_ids | set(self.end_ids) if token < self.vocab_size]
        source = _GrammarSource(
            tokens=self.token_bytes,
            eos_token_id=self.end_ids[0],
            bos_token_id=None,
            special_token_ids=special,
            spell=self._spell_exactly,
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=list(self.end_ids))

    def _spell_exactly(self, data: bytes) -> list[int]:
        """Tokens for text that a grammar forces. A normalizer must not change it, or they would not match."""
        token_ids = self.encode_continuation(data.decode(), literal=True)
        if b"".join(self.token_bytes[token] for token in token_ids) == data:
            return token_ids
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes]

    @cached_property
    def _single_bytes(self) -> dict[int, int]:
        return {data[0]: token for token, data in enumerate(self.token_bytes) if len(data) == 1}

    def _encode_around_added(self, text: str, literal: Container[int], *, leading_space: bool) -> list[int]:
        token_ids: list[int] = []
        start, strip_next, spaced = 0, False, leading_space
        for match in self._added_pattern.finditer(text):
            token = self._added[match[0]]
            if token.text in self._control_texts and match.start() in literal:
                continue
            stretch = text[start : match.start()]
            stretch = stretch.lstrip() if strip_next else stretch
            token_ids += self._plain(stretch.rstrip() if token.lstrip else stretch, leading_space=spaced)
            token_ids.append(token.id)
            start, strip_next = match.end(), token.rstrip
            spaced = leading_space and self._vocabulary.space_after_added
        return token_ids + self._plain(text[start:].lstrip() if strip_next else text[start:], leading_space=spaced)

    def _plain(self, text: str, *, leading_space: bool) -> list[int]:
        """Never a special token, though a SentencePiece vocabulary can reach one from its text."""
        token_ids: list[int] = []
        for token in self._vocabulary.pieces(text, leading_space=leading_space) if text else ():
            if token in self.special_ids and token != self._unknown_id:
                for character in self.spelling(token):
                    token_ids += self._vocabulary.pieces(character, leading_space=False)
            else:
                token_ids.append(token)
        return token_ids


class _GrammarSource(SimpleNamespace):
    """The callable with attributes that llguidance's TokenizerWrapper asks for."""

    def __call__(self, data: bytes) -> list[int]:
        token_ids: list[int] = self.spell(data)
        return token_ids


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Matches the longest of the texts. Shaped as a trie, since some vocabularies add a thousand tokens."""

    def branches(rests: list[str]) -> str:
        by_first: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            by_first.setdefault(rest[0], []).append(rest[1:])
        options = [re.escape(first) + branches(tails) for first, tails in by_first.items()]
        options += [""] * ("" in rests)
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(branches(texts) if texts else "(?!)")


def _text_of(token: Any) -> str | None:
    """Configuration files give a token as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _declared_tokens(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[AddedToken]:
    listed = checkpoint.read_json("added_tokens.json") or {}
    # That file does not say which are special. Those like ERNIE-VL's <|IMAGE_START|> are.
    tokens = {token_id: AddedToken(token_id, text, text.startswith("<|")) for text, token_id in listed.items()}
    for key, token in (config.get("added_tokens_decoder") or {}).items():
        flags = (bool(token.get(name)) for name in ("special", "lstrip", "rstrip"))
        tokens[int(key)] = AddedToken(int(key), token["content"], *flags)
    return list(tokens.values())


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    config = checkpoint.read_json("tokenizer_config.json") or {}
    roles = {**(checkpoint.read_json("special_tokens_map.json") or {}), **config}
    named = {role: text for role, token in roles.items() if role.endswith("_token") and (text := _text_of(token))}
    special = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = roles.get(key) or ()
        special += filter(None, map(_text_of, extra.values() if isinstance(extra, dict) else extra))

    if (name := tokenizer_file(checkpoint.small_files)) is None:
        raise StartupError(f"{checkpoint.folder} has neither tokenizer.json nor tokenizer.model.")
    path = checkpoint.folder / name
    vocabulary: Vocabulary
    try:
        declared = _declared_tokens(checkpoint, config)
        if path.suffix == ".json":
            vocabulary = JsonVocabulary(path, declared, special)
        else:
            vocabulary = SentencePieceVocabulary(path, declared, special, config)
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises the bare class
        raise StartupError(f"Cannot read the tokenizer {path}: {error}") from error
    return Tokenizer(vocabulary, checkpoint.config.vocab_size, named, checkpoint.generation.end_token_ids)
