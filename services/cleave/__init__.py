"""Cleave: an LLM server that runs prefill and decode in separate workers.

The names exported here are the public Python API. Each is imported on first use, so that the services stay light.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cleave.engine.sampling.processors import LogitsProcessor as LogitsProcessor
    from cleave.errors import CleaveError as CleaveError
    from cleave.errors import InvalidRequest as InvalidRequest
    from cleave.errors import StartupError as StartupError
    from cleave.offline.adapters import LoRARequest as LoRARequest
    from cleave.offline.async_llm import AsyncLLM as AsyncLLM
    from cleave.offline.llm import LLM as LLM
    from cleave.offline.params import SamplingParams as SamplingParams
    from cleave.offline.results import ClassificationOutput as ClassificationOutput
    from cleave.offline.results import CompletionOutput as CompletionOutput
    from cleave.offline.results import EmbeddingOutput as EmbeddingOutput
    from cleave.offline.results import Logprob as Logprob
    from cleave.offline.results import RequestOutput as RequestOutput
    from cleave.offline.results import ScoringOutput as ScoringOutput
    from cleave.offline.results import ToolCall as ToolCall

_EXPORTS = {
    "cleave.engine.sampling.processors": ("LogitsProcessor",),
    "cleave.errors": ("CleaveError", "InvalidRequest", "StartupError"),
    "cleave.offline.adapters": ("LoRARequest",),
    "cleave.offline.async_llm": ("AsyncLLM",),
    "cleave.offline.llm": ("LLM",),
    "cleave.offline.params": ("SamplingParams",),
    "cleave.offline.results": (
        "ClassificationOutput",
        "CompletionOutput",
        "EmbeddingOutput",
        "Logprob",
        "RequestOutput",
        "ScoringOutput",
        "ToolCall",
    ),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'cleave' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
