"""A vocabulary in Hugging Face's tokenizer.json: byte-level, SentencePiece-style or WordPiece."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from cleave.text.vocabulary import AddedToken, Vocabulary, sentencepiece_bytes


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level files write a visible Latin-1 byte as itself, and number the others from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): bytes([byte]) for byte in visible} | {
        chr(0x100 + place): bytes([byte]) for place, byte in enumerate(hidden)
    }


_BYTE_OF = _byte_alphabet()


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, with sequences flattened."""
    if stage is None:
        return
    if stage["type"] != "Sequence":
        yield stage
    for key in ("normalizers", "pretokenizers", "decoders"):
        for step in stage.get(key, ()):
            yield from _steps(step)


class JsonVocabulary(Vocabulary):
    def __init__(self, path: Path, declared: Sequence[AddedToken], special_texts: Sequence[str]) -> None:
        self._whole = whole = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        whole.no_truncation()
        whole.no_padding()
        self._add(declared, special_texts)
        self.added = [
            AddedToken(token_id, token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in whole.get_added_tokens_decoder().items()
        ]
        probe = whole.encode("a")
        own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.prefix_ids, self.suffix_ids = tuple(probe.ids[: own[0]]), tuple(probe.ids[own[-1] + 1 :])

        stages = tokenizers.Tokenizer(tokenizers.models.BPE())
        stages.normalizer, stages.pre_tokenizer, stages.decoder = whole.normalizer, whole.pre_tokenizer, whole.decoder
        spec = json.loads(stages.to_str())
        self._spaced = self._without_added_tokens(spec)
        self.space_after_added = self._drop_leading_space(spec)
        self._unspaced = self._without_added_tokens(spec)
        self._decoders = {step["type"]: step for step in _steps(spec["decoder"])}
        sample = self.pieces("a", leading_space=True)
        written = b"".join(self.raw_bytes(whole.id_to_token(token_id)) for token_id in sample)
        self.leading_space = written.startswith(b" ") and not whole.decode(sample).startswith(" ")

    def _add(self, declared: Sequence[AddedToken], special_texts: Sequence[str]) -> None:
        """tokenizer_config.json may name tokens that tokenizer.json lacks, or does not mark as special."""
        known = {token.content: token for token in self._whole.get_added_tokens_decoder().values()}
        self._whole.add_tokens(
            [
                tokenizers.AddedToken(
                    token.text, special=token.special, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in sorted(declared, key=lambda token: token.id)
                if token.text not in known
            ]
        )
        self._whole.add_special_tokens(
            [
                text
                for text in special_texts
                if self.token_id(text) is not None and not (text in known and known[text].special)
            ]
        )

    def _without_added_tokens(self, spec: dict[str, Any]) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        tokenizer.model = self._whole.model  # shared, not copied
        return tokenizer

    @staticmethod
    def _drop_leading_space(spec: dict[str, Any]) -> bool:
        """Edits out the steps that put a space before a text. True if they also put one after an added token."""
        everywhere = False
        for step in (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])):
            if step["type"] == "Prepend":
                everywhere, step["prepend"] = True, ""
            elif step["type"] == "Metaspace":
                everywhere, step["prepend_scheme"] = everywhere or step["prepend_scheme"] == "always", "never"
            elif step["type"] == "ByteLevel":
                everywhere, step["add_prefix_space"] = everywhere or step["add_prefix_space"], False
        return everywhere

    def spelling(self, token_id: int) -> str | None:
        spelling: str | None = self._whole.id_to_token(token_id)
        return spelling

    def token_id(self, spelling: str) -> int | None:
        token_id: int | None = self._whole.token_to_id(spelling)
        return token_id

    def raw_bytes(self, spelling: str) -> bytes:
        if "ByteLevel" in self._decoders:
            return b"".join([_BYTE_OF.get(character) or character.encode() for character in spelling])
        if "WordPiece" in self._decoders:
            inner = self._decoders["WordPiece"]["prefix"]
            return (spelling.removeprefix(inner) if spelling.startswith(inner) else f" {spelling}").encode()
        return sentencepiece_bytes(spelling)

    def pieces(self, text: str, *, leading_space: bool) -> list[int]:
        return _encode(self._spaced if leading_space else self._unspaced, text)

    def encode(self, text: str) -> list[int]:
        return _encode(self._whole, text)

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._whole.decode(list(token_ids), skip_special_tokens=False)
        return text


def _encode(tokenizer: Any, text: str) -> list[int]:
    # The batch call lets go of the GIL, and keeps no offsets.
    token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids
