"""How many blocks a worker's KV pool has."""

from cleave.checkpoint.progress import readable
from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.ops.device import Device
from cleave.resources.memory import GPU_CONTEXT_BYTES, gpu_activation_bytes, kv_pool_bytes
from cleave.settings import Settings

_MOST_BLOCKS = 1 << 20  # a small model on a large GPU would have more than are worth their bookkeeping


def pool_blocks(settings: Settings, checkpoint: Checkpoint, layout: KVLayout, device: Device | None) -> int:
    """For one rank, whose heads `layout` has. On a GPU, its weights must be loaded."""
    # One more than the longest sequence: a choice has its own copy of the last block of a shared prompt.
    least = -(-checkpoint.max_model_len // layout.block_size) + 1
    whole_block = layout.shard_bytes(checkpoint.config.kv_heads)
    if device is None or device.architecture == "interpreter":
        return max(kv_pool_bytes(checkpoint, settings) // whole_block, least)
    (free, total), activations = device.memory(), gpu_activation_bytes(checkpoint, settings)
    overhead = device.allocated + GPU_CONTEXT_BYTES + activations
    if settings.kv_cache_memory_bytes is not None:
        blocks = max(kv_pool_bytes(checkpoint, settings) // whole_block, least)
    else:
        # A share of the whole, not of what is free: other workers may be taking theirs at this moment.
        share = int(total * settings.gpu_memory_utilization)
        blocks = min((share - overhead) // layout.block_bytes, max(least, _MOST_BLOCKS))
        if blocks < least:
            needed = least * layout.block_bytes
            raise StartupError(
                f"This worker's share of the {device.name} is {readable(share)} of {readable(total)}. The weights take "
                f"{readable(device.allocated)} and a step {readable(overhead - device.allocated)}, which does not "
                f"leave the {readable(needed)} of KV that one sequence of {checkpoint.max_model_len:,} tokens needs. "
                + _advice(settings, (blocks - 1) * layout.block_size, fits_gpu=overhead + needed <= total)
            )
    if (pool := blocks * layout.block_bytes) + activations > free:
        flag = "--gpu-memory-utilization" if settings.kv_cache_memory_bytes is None else "--kv-cache-memory-bytes"
        raise StartupError(
            f"The {device.name} has {readable(free)} of {readable(total)} free, but this worker needs {readable(pool)} "
            f"for its KV pool and {readable(activations)} for a step. Lower {flag}, or stop what else uses the GPU."
        )
    return blocks


def _advice(settings: Settings, tokens: int, *, fits_gpu: bool) -> str:
    ways = [f"pass --max-model-len {tokens // 256 * 256}"] if tokens >= 256 else []
    if fits_gpu:
        ways.append("raise --gpu-memory-utilization, or run fewer workers on this GPU")
    ways.append("raise --tensor-parallel-size")
    if not settings.quantization:
        ways.append("pass --quantization wint8")
    return f"You can {', or '.join(ways)}."
