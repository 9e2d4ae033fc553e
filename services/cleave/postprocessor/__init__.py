"""Turns generated tokens into replies: text, thoughts, tool calls and logprobs."""
