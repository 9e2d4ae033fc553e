"""A vocabulary in a bare SentencePiece model, with the added tokens that the files beside it declare."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from cleave.text.vocabulary import AddedToken, Vocabulary, sentencepiece_bytes


class SentencePieceVocabulary(Vocabulary):
    def __init__(
        self, path: Path, declared: Sequence[AddedToken], special_texts: Sequence[str], config: Mapping[str, Any]
    ) -> None:
        self._spaced = model = SentencePieceProcessor(model_file=str(path))
        spec = ModelProto.FromString(path.read_bytes())
        self.leading_space = spec.normalizer_spec.add_dummy_prefix
        spec.normalizer_spec.add_dummy_prefix = spec.normalizer_spec.remove_extra_whitespaces = False
        self._unspaced = SentencePieceProcessor(model_proto=spec.SerializeToString())
        self._size: int = model.get_piece_size()

        added = {
            piece: AddedToken(piece, model.id_to_piece(piece), special=True)
            for piece in range(self._size)
            if model.is_control(piece) or model.is_unknown(piece)
        } | {token.id: token for token in declared}
        self._added_ids = {token.text: token.id for token in added.values()}
        for text in special_texts:
            if (token_id := self.token_id(text)) is not None:
                added[token_id] = replace(added.get(token_id, AddedToken(token_id, text, True)), special=True)
        self._added = added
        self.added = list(added.values())

        llama = str(config.get("tokenizer_class", "")).startswith("Llama")
        self.prefix_ids = (model.bos_id(),) if config.get("add_bos_token", llama) else ()
        self.suffix_ids = (model.eos_id(),) if config.get("add_eos_token") else ()
        self.space_after_added = config.get("legacy") is not False

    def spelling(self, token_id: int) -> str | None:
        if token_id in self._added:
            return self._added[token_id].text
        return self._spaced.id_to_piece(token_id) if token_id < self._size else None

    def token_id(self, spelling: str) -> int | None:
        if spelling in self._added_ids:
            return self._added_ids[spelling]
        piece: int = self._spaced.piece_to_id(spelling)
        return None if self._spaced.is_unknown(piece) else piece

    def raw_bytes(self, spelling: str) -> bytes:
        return sentencepiece_bytes(spelling)

    def pieces(self, text: str, *, leading_space: bool) -> list[int]:
        token_ids: list[int] = (self._spaced if leading_space else self._unspaced).encode(text)
        return token_ids
