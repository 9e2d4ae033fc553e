"""Turns generated tokens into replies: text, reasoning, tool calls and logprobs."""
