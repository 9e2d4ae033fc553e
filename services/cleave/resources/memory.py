"""How much memory a model's weights and KV pools take, and whether this machine has it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cleave.checkpoint.head import HEAD, TABLE, head_is_table
from cleave.checkpoint.progress import readable
from cleave.checkpoint.shards import list_tensors
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.split import heads_of
from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.settings import Settings

log = logging.getLogger(__name__)

GPU_CONTEXT_BYTES = 1 << 30  # CUDA's context, the kernels, the graphs and the library's rounding
_GPU_SCRATCH_BYTES = 512 << 20  # what a step takes whatever its rows, such as attention's partial sums
_WORKER_BYTES = 512 << 20  # for each rank: Python, Paddle, the kernels and one step's activations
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


@dataclass(frozen=True)
class ModelWorkers:
    checkpoint: Checkpoint
    workers: Sequence[Settings]

    @property
    def weight_bytes(self) -> int:
        """In this machine's own memory, as are the others."""
        settings, sizes = self.workers[0], self._sizes
        # CPU workers of one size map the same packed weights; each reference worker has its own.
        copies = () if settings.device == "gpu" else sizes if settings.ops == "reference" else set(sizes)
        return sum(size * _rank_weight_bytes(self.checkpoint, settings, size) for size in copies)

    @property
    def pool_bytes(self) -> int:
        settings = self.workers[0]
        pool = kv_pool_bytes(self.checkpoint, settings)
        if settings.device == "gpu" and settings.ops != "reference":
            return 0
        return sum(size * _rank_part(self.checkpoint, pool, size) for size in self._sizes)

    @property
    def tier_bytes(self) -> int:
        return sum(worker.kv_host_bytes for worker in self.workers if worker.device == "gpu")

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.tier_bytes + sum(self._sizes) * _WORKER_BYTES

    @property
    def _sizes(self) -> list[int]:
        return [worker.tensor_parallel_size for worker in self.workers]

    def with_pools(self, part: float) -> "ModelWorkers":
        """Default pools keep one sequence, and this part of the rest."""
        settings = self.workers[0]
        if settings.kv_cache_memory_bytes is not None or not self.pool_bytes:
            return self
        least = kv_pool_bytes(self.checkpoint, settings.changed(max_num_seqs=1))
        size = least + int(part * (kv_pool_bytes(self.checkpoint, settings) - least))
        return ModelWorkers(self.checkpoint, [worker.changed(kv_cache_memory_bytes=size) for worker in self.workers])


def fit_together(models: Sequence[ModelWorkers], running: Sequence[ModelWorkers] = ()) -> Sequence[ModelWorkers]:
    """Refuses models that this machine's own memory cannot hold beside those `running`, whatever its GPUs take.

    The default pools of several models shrink until they take half of what is left, at most.
    """
    if len(models) == 1 and not running:
        check_fit(models[0].checkpoint, models[0].workers)
        return models
    smallest = [*running, *(model.with_pools(0) for model in models)]
    least, limit = sum(model.total_bytes for model in smallest), memory_limit()
    if least > limit:
        each = "; ".join(
            f"{model.workers[0].model_names[0]} {readable(model.total_bytes)}, with {readable(model.weight_bytes)} of "
            f"weights and {readable(model.pool_bytes)} of KV pools"
            for model in smallest
        )
        raise StartupError(
            f"Not enough memory for these models together: they need {readable(least)} ({each}), and this machine "
            f"allows {readable(limit)}. Run fewer models or workers, or lower --max-model-len or "
            "--kv-cache-memory-bytes."
        )
    more = sum(model.total_bytes for model in (*running, *models)) - least
    if 2 * more > limit - least:
        models = [model.with_pools((limit - least) / (2 * more)) for model in models]
    _warn_unless_free(sum(model.total_bytes for model in models), "the models take")
    return models


def check_fit(checkpoint: Checkpoint, workers: Sequence[Settings]) -> None:
    """Refuses a model that these workers cannot hold in this machine's own memory, whatever its GPUs take."""
    settings, count, model = workers[0], len(workers), ModelWorkers(checkpoint, workers)
    needed, weights, pools, limit = model.total_bytes, model.weight_bytes, model.pool_bytes, memory_limit()
    pool, fixed = kv_pool_bytes(checkpoint, settings), needed - pools
    if needed > limit:
        advice = _advice(checkpoint, settings, (limit - fixed) * pool // pools if pools else 0)
        raise StartupError(
            f"Not enough memory for {settings.model}: it needs {readable(needed)} ({readable(weights)} of weights, "
            f"and {count} x ({readable(pools // count)} of KV pool + {readable((fixed - weights) // count)}) for the "
            f"workers), and this machine allows {readable(limit)}. "
            + ("Lower --kv-host-bytes, which each worker takes." if needed - model.tier_bytes <= limit else advice)
        )
    _warn_unless_free(needed, "the model takes")


def _warn_unless_free(needed: int, subject: str) -> None:
    if needed > (free := psutil.virtual_memory().available):
        log.warning("With full KV pools %s %s, and only %s is free now", subject, readable(needed), readable(free))


def gpu_rank_bytes(checkpoint: Checkpoint, settings: Settings) -> int:
    """The least that a rank takes of its GPU: its weights, a step, and the pool that was asked for or one sequence."""
    size, pool = settings.tensor_parallel_size, 0
    if checkpoint.config.causal and settings.ops == "tuned":
        least = (checkpoint.max_model_len + 2 * settings.block_size) * _token_bytes(checkpoint)
        pool = kv_pool_bytes(checkpoint, settings) if settings.kv_cache_memory_bytes else least
    step = GPU_CONTEXT_BYTES + gpu_activation_bytes(checkpoint, settings)
    return _rank_weight_bytes(checkpoint, settings, size) + _rank_part(checkpoint, pool, size) + step


def gpu_activation_bytes(checkpoint: Checkpoint, settings: Settings) -> int:
    """Generous, in float32: a layer's rows in the longest step, and the sampler's copies of the logits."""
    config = checkpoint.config
    rows = settings.max_num_batched_tokens * (8 * config.hidden_size + 3 * config.intermediate_size)
    return _GPU_SCRATCH_BYTES + 4 * (rows + 4 * settings.max_num_seqs * config.vocab_size)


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
    config = checkpoint.config
    return KVLayout.uniform(config.layers, config.kv_heads, config.head_size, block_size=1).block_bytes


def _rank_part(checkpoint: Checkpoint, pool: int, size: int) -> int:
    heads = checkpoint.config.kv_heads
    return pool * len(heads_of(heads, 0, size)) // heads


def _rank_weight_bytes(checkpoint: Checkpoint, settings: Settings, size: int) -> int:
    config = checkpoint.config
    stored = 32 if config.dtype == "float32" else 16
    if settings.ops == "reference":
        bits: float = 32
    elif settings.quantization:
        bits = _QUANTIZED_BITS[settings.quantization]
    else:
        bits = 16 if settings.device == "gpu" else stored
    parameters = checkpoint.weight_bytes * 8 // stored
    table = min(parameters, config.vocab_size * config.hidden_size)  # every rank has the whole of the embeddings
    tied, copies = _tying(checkpoint)
    rest = parameters - copies * table
    if tied and size > 1:  # and its share of them again, as the head
        rest += table
    return int((table + rest / size) * bits / 8)


def _tying(checkpoint: Checkpoint) -> tuple[bool, int]:
    """Whether the embeddings are the head too, and how many times they are stored."""
    config = checkpoint.config
    if not config.generates or not all(shard.exists() for shard in checkpoint.shards):  # not downloaded yet
        return config.generates and bool(config.tied), 1
    stored = list_tensors(checkpoint.shards)
    if config.tied is False or not head_is_table(stored):
        return False, 1
    return True, sum(name.endswith((HEAD, TABLE)) for name in stored)


def _advice(checkpoint: Checkpoint, settings: Settings, pool_room: int) -> str:
    tokens = pool_room // _token_bytes(checkpoint) // 256 * 256
    if tokens <= 0:
        return "Use a smaller model or a larger machine."
    pool = tokens * _token_bytes(checkpoint)
    flags = [f"--max-model-len {tokens}"] if tokens < checkpoint.max_model_len else []
    if settings.kv_cache_memory_bytes or pool < memory_limit() // _POOL_SHARE or not flags:
        flags.append(f"--kv-cache-memory-bytes {pool}")
    return f"It fits with {' '.join(flags)} or less."
