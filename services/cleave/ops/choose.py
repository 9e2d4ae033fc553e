"""Picks the `Ops` that the settings ask for."""

from cleave.errors import StartupError
from cleave.ops.base import Ops
from cleave.ops.group import Group
from cleave.settings import Settings


def make_ops(settings: Settings, model_key: str, *, role: str, group: Group | None = None) -> Ops:
    """`role` is "prefill", "decode" or "offline". Packed weights are kept under `model_key`.

    A device that is still "auto" here means the CPU: `cleave.ops.gpu.allotment` settles it before a worker loads.
    """
    rank = group.rank if group else 0
    # Each is imported on its own, since a host need not have Triton, or else need not have Paddle.
    if settings.ops == "tuned" and settings.device == "gpu":
        if settings.quantization == "wint4":
            raise StartupError("--quantization wint4 has no GPU kernels: pass wint8, or --device cpu.")
        from cleave.ops.gpu.choose import open_device
        from cleave.ops.gpu.ops import GpuOps

        return GpuOps(settings, open_device(settings, rank), group)

    from cleave.ops.paddle_tensors import use_place

    use_place(settings.gpu_of(rank) if settings.device == "gpu" else None)
    if settings.ops == "tuned":
        from cleave.ops.tuned.ops import TunedOps
        from cleave.ops.tuned.targets import host_targets

        return TunedOps(settings, model_key, host_targets()[0], decodes=role != "prefill", group=group)
    if settings.quantization:
        raise StartupError(f"--quantization {settings.quantization} needs --ops tuned: the reference runs in float32.")
    from cleave.ops.reference import ReferenceOps

    return ReferenceOps(group)
