"""Cleave: an LLM server that runs prefill and decode in separate workers."""
