"""Cleave: an LLM server that runs prefill and decode in separate workers.

The names exported here are the public Python API. Each is imported on first use, so that the services stay light.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cleave.engine.sampling.processors import LogitsProcessor as LogitsProcessor

_EXPORTS = {
    "cleave.engine.sampling.processors": ("LogitsProcessor",),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'cleave' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
