"""Which GPUs each worker gets, and how much of their memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cleave.checkpoint.progress import readable
from cleave.errors import StartupError
from cleave.resources.inventory import Gpu
from cleave.resources.memory import GPU_CONTEXT_BYTES
from cleave.settings import Settings

_LEAST_CAPABILITY = (8, 0)  # for matmuls in bfloat16


@dataclass(eq=False)
class Tenant:
    """A worker that wants GPUs."""

    settings: Settings
    need: int  # bytes, for each rank
    usable: Sequence[Gpu]
    grows: bool  # its KV pool takes whatever it is given
    own_share: bool  # its --gpu-memory-utilization is for its model's workers alone
    gpus: list[Gpu] = field(default_factory=list)


def share_gpus(tenants: Sequence[Tenant], taken: Mapping[int, float]) -> list[Settings]:
    """Each rank goes to the GPU with the fewest. `taken` is the share of each GPU that running workers have."""
    ranks: defaultdict[int, list[Tenant]] = defaultdict(list)  # by the GPU's index
    for tenant in sorted(tenants, key=lambda tenant: (len(tenant.usable), -_size(tenant), -tenant.need)):
        # Whole GiB, so that GPUs which are as good as equal go in their order, and a group gets neighbours.
        merits = {
            gpu: (
                _spare(gpu, [*ranks[gpu.index], tenant], taken) < 0,
                len(ranks[gpu.index]) + (gpu.index in taken),
                -(room_on(tenant.settings, gpu) >> 30),
            )
            for gpu in tenant.usable
        }
        tenant.gpus = sorted(merits, key=merits.__getitem__)[: _size(tenant)]
        for gpu in tenant.gpus:
            ranks[gpu.index].append(tenant)
    return [
        tenant.settings.changed(
            gpu_ids=[gpu.index for gpu in tenant.gpus],
            gpu_memory_utilization=min(_share(tenant, gpu, ranks[gpu.index], taken) for gpu in tenant.gpus),
        )
        for tenant in tenants
    ]


def _size(tenant: Tenant) -> int:
    return tenant.settings.tensor_parallel_size


def _share(tenant: Tenant, gpu: Gpu, there: Sequence[Tenant], taken: Mapping[int, float]) -> float:
    """Those on one GPU get what they need, and their KV pools equal parts of the rest."""
    if (spare := _spare(gpu, there, taken)) < 0:
        needed = sum(_claim(other, gpu, there) for other in there)
        names = list(dict.fromkeys(other.settings.model_names[0] for other in there))
        whose = f" of {', '.join(names)}" if names[1:] else ""
        raise StartupError(
            f"{len(there)} workers{whose} would share GPU {gpu.index} ({gpu.name}) and need {readable(needed)}, but "
            f"it has room for {readable(max(0, needed + spare))}. Run fewer (--prefill 0 leaves all to decode), lower "
            "--max-model-len, or pass --quantization wint8."
        )
    sharing = [other for other in there if not other.own_share]
    growing = [other for other in sharing if other.grows] or sharing
    return (_claim(tenant, gpu, there) + (spare // len(growing) if tenant in growing else 0)) / gpu.total


def _claim(tenant: Tenant, gpu: Gpu, there: Sequence[Tenant]) -> int:
    if not tenant.own_share:
        return tenant.need
    siblings = sum(other.settings.model_names == tenant.settings.model_names for other in there)
    return max(tenant.need, room_on(tenant.settings, gpu) // siblings)


def _spare(gpu: Gpu, there: Sequence[Tenant], taken: Mapping[int, float]) -> int:
    rooms = [room_on(tenant.settings, gpu) for tenant in there if not tenant.own_share]
    room = min(rooms, default=min(gpu.total, gpu.free + GPU_CONTEXT_BYTES))
    return room - int(taken.get(gpu.index, 0) * gpu.total) - sum(_claim(tenant, gpu, there) for tenant in there)


def room_on(settings: Settings, gpu: Gpu) -> int:
    """The default share yields to what else is on the GPU, such as a desktop."""
    share = int(settings.gpu_memory_utilization * gpu.total)
    return share if "gpu_memory_utilization" in settings.model_fields_set else min(share, gpu.free)


def gpu_faults(settings: Settings, gpus: Sequence[Gpu], need: int) -> dict[Gpu, str]:
    """A sentence for each GPU that is of no use to a rank which needs so many bytes."""
    faults = {gpu: fault for gpu in gpus if (fault := _fault(settings, gpu, need))}
    memory: Counter[tuple[int, int]] = Counter()
    for gpu in gpus:
        memory[gpu.capability] += 0 if gpu in faults else gpu.total
    # Architectures round differently, so their workers have different fingerprints and would transfer no KV.
    others = (gpu for gpu in gpus if gpu not in faults and gpu.capability != max(memory, key=memory.__getitem__))
    faults |= dict.fromkeys(others, "has another architecture than the GPUs in use")
    return {gpu: f"GPU {gpu.index}{gpu.name and f' ({gpu.name})'} {fault}." for gpu, fault in faults.items()}


def _fault(settings: Settings, gpu: Gpu, need: int) -> str:
    room = room_on(settings, gpu)
    if gpu.fault:
        return f"cannot be opened: {gpu.fault}"
    if gpu.capability < _LEAST_CAPABILITY and settings.ops == "tuned":
        return "has compute capability {}.{}, and {}.{} is needed".format(*gpu.capability, *_LEAST_CAPABILITY)
    if gpu.free < need <= settings.gpu_memory_utilization * gpu.total:
        return f"has {readable(gpu.free)} free, and a worker needs {readable(need)}: stop what else uses it"
    if need > room:
        return (
            f"has room for {readable(room)} of its {readable(gpu.total)}, and a worker needs {readable(need)}: lower "
            "--max-model-len, or pass --quantization wint8 or a larger --tensor-parallel-size"
        )
    if room > gpu.free + GPU_CONTEXT_BYTES:  # a context was open when `free` was read
        return f"has {readable(gpu.free)} free, and --gpu-memory-utilization asks for {readable(room)}"
    return ""
