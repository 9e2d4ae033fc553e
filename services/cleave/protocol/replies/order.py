"""The order of a delta's pieces, for the APIs whose replies are a row of blocks with one open at a time."""

from collections.abc import Container

from cleave.v1.inference_pb2 import Delta, ToolCall


def around_text(delta: Delta, begun: Container[int]) -> tuple[list[ToolCall], list[ToolCall]]:
    """The pieces of calls that come before the delta's text, since they end a call that has `begun`, and the rest."""
    pieces = list(delta.tool_calls)
    split = next((at for at, piece in enumerate(pieces) if piece.index not in begun), len(pieces))
    return pieces[:split], pieces[split:]
