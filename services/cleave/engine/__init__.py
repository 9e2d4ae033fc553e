"""Batching, sampling and running a model."""
