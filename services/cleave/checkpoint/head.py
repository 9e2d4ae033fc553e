"""A checkpoint's output head. As in transformers, one that is stored counts, though the config may call it tied."""

from collections.abc import Mapping

import numpy as np

from cleave.checkpoint.shards import Stored

HEAD, TABLE = "lm_head.weight", "embed_tokens.weight"  # the table is under its family's prefix
_PIECE = 1 << 20  # numbers compared at a time


def head_is_table(stored: Mapping[str, Stored]) -> bool:
    """Whether the embeddings and the head are one matrix: only one is stored, or both with equal values."""
    table = next((tensor for name, tensor in stored.items() if name.endswith(TABLE)), None)
    if table is None or (head := stored.get(HEAD)) is None:
        return True
    if len(head.shape) != 2 or 0 in head.shape:
        return False
    if head.shape == table.shape:
        return all(np.array_equal(head.rows(piece).read(), table.rows(piece).read()) for piece in _pieces(head))
    if head.shape == table.shape[::-1]:  # as Paddle has it
        columns = table.read().T
        return all(
            np.array_equal(head.rows(piece).read(), columns[piece.start : piece.stop]) for piece in _pieces(head)
        )
    return False


def _pieces(matrix: Stored) -> list[range]:
    rows = range(matrix.shape[0])
    step = max(1, _PIECE // matrix.shape[-1])
    return [rows[start : start + step] for start in rows[::step]]
