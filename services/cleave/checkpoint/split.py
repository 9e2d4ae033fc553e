"""How a model's attention heads are dealt out to the ranks of a tensor-parallel group."""

from cleave.checkpoint.config import ModelConfig
from cleave.errors import StartupError


def check_split(config: ModelConfig, size: int) -> None:
    """Refuses a number of ranks that the model cannot be split among."""
    if size > 1 and not config.causal:
        raise StartupError(f"An encoder runs on one device, so the tensor-parallel size must be 1, not {size}.")
    if not _fits(config, size):
        sizes = ", ".join(str(other) for other in range(1, config.heads + 1) if _fits(config, other))
        raise StartupError(
            f"A tensor-parallel size of {size} does not split this model's {config.heads} attention heads and "
            f"{config.kv_heads} KV heads evenly. These sizes do: {sizes}."
        )


def heads_of(heads: int, rank: int, size: int) -> range:
    """The query or KV heads that a rank holds. With fewer heads than ranks, neighbouring ranks hold the same one."""
    first = heads * rank // size
    return range(first, first + max(1, heads // size))


def _fits(config: ModelConfig, size: int) -> bool:
    return config.heads % size == 0 and (config.kv_heads % size == 0 or size % config.kv_heads == 0)
