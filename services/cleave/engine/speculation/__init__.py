"""Speculative decoding: where draft tokens come from."""
