"""A worker's fingerprint: a name for all that decides a bit of its KV, its tokens, its logprobs or its embeddings."""

import inspect
from abc import ABC
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import xxhash

from cleave.checkpoint.processor import image_config
from cleave.checkpoint.source import Checkpoint
from cleave.ops.sources import source_digest
from cleave.settings import Settings

# These only carry requests and results about. Every other file counts, so a new one cannot be forgotten.
CARRIERS = ("bench", "cli", "cluster", "controller", "gateway", "protocol", "rpc", "telemetry")
# Those that compute a part of a result. The ones behind an `Ops` are in its variant.
LIBRARIES = ("av", "jinja2", "llguidance", "ml-dtypes", "numpy", "pillow", "sentencepiece", "tokenizers")
# Read as the code is imported: files that are replaced later are not what this process runs.
_SOFTWARE = [source_digest("**/*.py", without=CARRIERS), *map(version, LIBRARIES)]


def worker_fingerprint(settings: Settings, checkpoint: Checkpoint, variant: str) -> str:
    """Without the group's size, since every size gives the same bits."""
    config = checkpoint.config
    rest = _digest([_SOFTWARE, image_config(checkpoint) if config.vision else None])
    fingerprint = f"{checkpoint.key}/{settings.quantization or 'unquantized'}/{variant}/{rest}"
    if config.causal:
        fingerprint += f"/kv{config.layers}x{config.kv_heads}x{config.head_size}x{settings.block_size}"
    return fingerprint


def sampling_suffix(raw_logprobs: bool, processors: Sequence[type]) -> str:
    """What decode's own settings add. They change no KV, so workers pair on what comes before the plus sign."""
    if raw_logprobs and not processors:
        return ""
    sources = []
    for kind in (base for processor in processors for base in processor.__mro__ if base is not ABC):
        with suppress(TypeError, OSError):  # a class without a file is known by its name alone
            sources.append(Path(inspect.getfile(kind)).read_bytes())
    return f"+{_digest([raw_logprobs, [kind.__qualname__ for kind in processors], sources])}"


def _digest(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())
