"""Reads an adapter's folder whole. Its digest is of what was read, so the two agree whatever happens on disk."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleave.adapters.config import CONFIG, MERGE, LoraConfig, parse_lora_config
from cleave.checkpoint.files import folder_sizes, read_json
from cleave.checkpoint.progress import readable
from cleave.checkpoint.shards import list_tensors
from cleave.errors import StartupError

WEIGHTS = "adapter_model.safetensors"
MAX_BYTES = 8 << 30

_PREFIX = "base_model.model."
_STACKS = ("down_proj", "gate_up_proj")  # of experts, the outermost wrapper's first
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")


class Factors(NamedTuple):
    """A module's update is `scale` times b a."""

    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class AdapterFiles:
    folder: Path
    config: LoraConfig
    factors: dict[str, Factors]  # by module, as transformers names it
    copies: dict[str, NDArray[Any]]  # by name: tensors of the base model, which peft saves beside an updated head
    digest: bytes


def require_files(names: Collection[str], source: str) -> None:
    if CONFIG not in names:
        raise StartupError(f"{source} has no {CONFIG}, so it is not an adapter in PEFT's format.")
    if WEIGHTS not in names:
        pickled = " adapter_model.bin is a pickle, which is never read: save it with safe_serialization=True."
        raise StartupError(f"{source} has no {WEIGHTS}.{pickled if 'adapter_model.bin' in names else ''}")


def read_adapter(folder: Path) -> AdapterFiles:
    require_files(folder_sizes(folder), str(folder))
    config, stored = parse_lora_config(read_json(folder / CONFIG) or {}), list_tensors([folder / WEIGHTS])
    if (size := sum(tensor.size for tensor in stored.values())) > MAX_BYTES:
        raise StartupError(f"{WEIGHTS} has {readable(size)}, which is over the limit of {readable(MAX_BYTES)}.")
    digest, pairs, copies = hashlib.sha256(), dict[str, dict[str, NDArray[Any]]](), {}
    for name in sorted(stored):
        array, name = stored[name].read(), name.removeprefix(_PREFIX)
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        if found := _FACTOR.fullmatch(name):
            pairs.setdefault(found[1], {})[found[2]] = array
        elif "lora_" in name:
            what = "an update of an embedding" if "lora_embedding" in name else "no factor of a plain LoRA update"
            raise StartupError(f"The tensor {name} is {what}, which Cleave cannot apply. {MERGE}")
        else:
            copies[name.replace(".base_layer.", ".")] = array
    if not pairs:
        raise StartupError(f"{WEIGHTS} has no lora_A and lora_B tensors.")
    factors = {name: each for module, pair in pairs.items() for name, each in _factors(config, module, pair).items()}
    digest.update(repr([(name, each.scale) for name, each in factors.items()]).encode())
    return AdapterFiles(folder, config, factors, copies, digest.digest())


def _factors(config: LoraConfig, module: str, pair: dict[str, NDArray[Any]]) -> dict[str, Factors]:
    """One module's, or each expert's where peft has updated their stack as one parameter."""
    if len(pair) < 2:
        raise StartupError(f"{WEIGHTS} lacks {module}.lora_{'B' if 'A' in pair else 'A'}.weight.")
    a, b, stack = pair["A"], pair["B"], _stack(config, module)
    parameter = stack or (f"{module}.weight" if config.targets(f"{module}.weight") else None)
    if not parameter and (key := config.left_out_by(module)):
        raise StartupError(f"{WEIGHTS} updates {module}, but {key} in {CONFIG} leaves it out.")
    rank, scale = config.rank(parameter or module), config.scale(parameter or module)
    count = max(1, len(a) // rank) if stack and a.ndim == b.ndim == 2 else 1
    if a.shape[:1] != (count * rank,) or b.shape[1:2] != (count * rank,):
        raise StartupError(
            f"{CONFIG} gives {module} the rank {rank}, but its tensors have the shapes {list(a.shape)} and "
            f"{list(b.shape)}."
        )
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise StartupError(f"The update of {module} holds numbers that are not finite: its training has diverged.")
    if not stack:
        return {module: Factors(a, b, scale)}
    experts, _, name = stack.rpartition(".")  # a is [experts x rank, inputs], but b [outputs, rank x experts]
    return {f"{experts}.{at}.{name}": Factors(a[at * rank :][:rank], b[:, at::count], scale) for at in range(count)}


def _stack(config: LoraConfig, module: str) -> str | None:
    """peft wraps the experts once for each stack that it targets, and names only the wrappers."""
    experts, depth = module.replace(".base_layer", ""), module.count(".base_layer")
    stacks = [stack for name in _STACKS if config.targets(stack := f"{experts}.{name}")]
    return stacks[depth] if experts.endswith(".experts") and depth < len(stacks) else None
