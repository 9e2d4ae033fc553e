"""Rewrites a JSON Schema, as programs really write them, into the part of the language that llguidance enforces."""

from cleave.preprocessor.schemas.writer import enforceable

__all__ = ["enforceable"]
