"""Picks the `Ops` that the settings ask for."""

from cleave.errors import StartupError
from cleave.ops.base import Ops
from cleave.ops.reference import ReferenceOps
from cleave.ops.tuned.ops import TunedOps
from cleave.ops.tuned.targets import host_targets
from cleave.settings import Settings


def make_ops(settings: Settings, model_key: str, *, role: str) -> Ops:
    """`role` is "prefill", "decode" or "offline". Packed weights are kept under `model_key`."""
    if settings.ops == "tuned":
        return TunedOps(settings, model_key, host_targets()[0], decodes=role != "prefill")
    if settings.quantization:
        raise StartupError(f"--quantization {settings.quantization} needs --ops tuned: the reference runs in float32.")
    return ReferenceOps()
