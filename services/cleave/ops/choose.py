"""Picks the `Ops` that the settings ask for."""

from cleave.errors import StartupError
from cleave.ops.base import Ops
from cleave.ops.reference import ReferenceOps
from cleave.settings import Settings


def make_ops(settings: Settings, model_key: str, *, role: str) -> Ops:
    """`role` is "prefill", "decode" or "offline"."""
    if settings.ops == "reference" and settings.quantization:
        raise StartupError(f"--quantization {settings.quantization} needs --ops tuned: the reference runs in float32.")
    return ReferenceOps()
