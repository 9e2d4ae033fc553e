"""How much memory a model's weights and KV pools take, and whether this machine has it."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil

from cleave.checkpoint.progress import readable
from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings

log = logging.getLogger(__name__)

_WORKER_BYTES = 512 << 20  # Python, Paddle, the kernels and one step's activations
_QUANTIZED_BITS = {"wint8": 8.5, "wint4": 5}  # a weight and its share of the scales
_POOL_SHARE = 16  # beyond one sequence, a default pool takes at most this fraction of the machine


def kv_pool_bytes(checkpoint: Checkpoint, settings: Settings) -> int:
    """The size of one worker's pool: whole blocks, and enough for one sequence of `max_model_len` tokens."""
    if not checkpoint.config.causal:
        return 0
    block = _token_bytes(checkpoint) * settings.block_size
    sequence = -(-checkpoint.max_model_len // settings.block_size) * block
    size = settings.kv_cache_memory_bytes
    if size is None:
        return max(sequence, min(sequence * settings.max_num_seqs, memory_limit() // _POOL_SHARE) // block * block)
    if size < sequence:
        tokens = size // block * settings.block_size
        raise StartupError(
            f"--kv-cache-memory-bytes {readable(size)} holds {tokens:,} tokens, but one sequence of "
            f"{checkpoint.max_model_len:,} needs {readable(sequence)}. Raise it"
            + (f", or pass --max-model-len {tokens}." if tokens else ".")
        )
    return size // block * block


def check_fit(checkpoint: Checkpoint, settings: Settings, workers: int) -> None:
    """Refuses a model that `workers` workers on this machine cannot hold. The weights need not be downloaded yet."""
    weights = _weight_bytes(checkpoint, settings, workers)
    pool = kv_pool_bytes(checkpoint, settings)
    needed, limit = weights + workers * (pool + _WORKER_BYTES), memory_limit()
    if needed > limit:
        raise StartupError(
            f"Not enough memory for {settings.model}: it needs {readable(needed)} ({readable(weights)} of weights, "
            f"and {workers} x ({readable(pool)} of KV pool + {readable(_WORKER_BYTES)}) for the workers), and this "
            f"machine allows {readable(limit)}. {_advice(checkpoint, settings, (limit - weights) // max(workers, 1))}"
        )
    if needed > (free := psutil.virtual_memory().available):
        log.warning("With full KV pools the model takes %s, and only %s is free now", readable(needed), readable(free))


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less where this process's control group or one above it has a limit."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # no such level inside a container, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    membership = root / "proc/self/cgroup"
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, version 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            level = Path(group.lstrip("/"))
            files += [root / "sys/fs/cgroup" / controllers / folder / name for folder in (level, *level.parents)]
    return files


def _token_bytes(checkpoint: Checkpoint) -> int:
    """A key and a value of 16 bits for each layer and head."""
    config = checkpoint.config
    return config.layers * 2 * config.kv_heads * config.head_size * 2


def _weight_bytes(checkpoint: Checkpoint, settings: Settings, workers: int) -> int:
    parameters = checkpoint.weight_bytes // (4 if checkpoint.config.dtype == "float32" else 2)
    if settings.ops == "reference":
        return workers * parameters * 4  # each worker has its own copy, in float32
    if settings.quantization:
        return int(parameters * _QUANTIZED_BITS[settings.quantization] / 8)
    return checkpoint.weight_bytes  # mapped once for all workers


def _advice(checkpoint: Checkpoint, settings: Settings, worker_room: int) -> str:
    tokens = (worker_room - _WORKER_BYTES) // _token_bytes(checkpoint) // 256 * 256
    if tokens <= 0:
        return "Use a smaller model or a larger machine."
    pool = tokens * _token_bytes(checkpoint)
    flags = [f"--max-model-len {tokens}"] if tokens < checkpoint.max_model_len else []
    if settings.kv_cache_memory_bytes or pool < memory_limit() // _POOL_SHARE or not flags:
        flags.append(f"--kv-cache-memory-bytes {pool}")
    return f"It fits with {' '.join(flags)} or less."
