"""Settles whether this host's workers run on CPUs or GPUs, which GPUs each gets, and how much of their memory."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from cleave.checkpoint.progress import readable
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.split import check_split
from cleave.errors import StartupError
from cleave.resources.builds import check_triton, choose_build, interpreting
from cleave.resources.inventory import Gpu, Inventory, take_inventory
from cleave.resources.memory import GPU_CONTEXT_BYTES, check_fit, gpu_rank_bytes
from cleave.settings import Settings

log = logging.getLogger(__name__)

_LEAST_CAPABILITY = (8, 0)  # for matmuls in bfloat16
_LEAST_CUDA = 12  # Triton's machine code loads on no older driver


def allot(settings: Settings, checkpoint: Checkpoint, sizes: Sequence[int]) -> list[Settings]:
    """The settings of workers with so many ranks each. Refuses what cannot fit; the weights need not be here yet."""
    for size in sizes:
        check_split(checkpoint.config, size)
    workers = _on_gpus(settings, checkpoint, sizes) or _workers(settings, "cpu", sizes)
    check_fit(checkpoint, workers)
    return workers


def _workers(settings: Settings, device: str, sizes: Sequence[int]) -> list[Settings]:
    return [settings.changed(device=device, tensor_parallel_size=size) for size in sizes]


def _on_gpus(settings: Settings, checkpoint: Checkpoint, sizes: Sequence[int]) -> list[Settings] | None:
    insists = settings.device == "gpu"
    if settings.device == "cpu" or (interpreting() and not insists):
        return None
    inventory = None if interpreting() else take_inventory(settings.gpu_ids)
    if inventory == Inventory():
        if insists:
            raise StartupError(
                "--device gpu finds no NVIDIA GPU: there is none, it has no driver, or CUDA_VISIBLE_DEVICES hides it."
            )
        return None
    try:
        if inventory is not None:
            _check_hardware(settings, inventory)
        _check_software(settings, inventory, max(sizes))
        workers = _workers(settings, "gpu", sizes)
        return workers if inventory is None else _place(workers, checkpoint, inventory.gpus)
    except StartupError as error:
        if insists:
            raise StartupError(f"--device gpu cannot be used. {error.message}") from None
        log.warning("Running on CPUs, as no GPU can be used. %s (--device cpu skips this check.)", error.message)
        return None


def _check_hardware(settings: Settings, inventory: Inventory) -> None:
    """Comes first, since no package would mend these."""
    if inventory.fault:
        raise StartupError(inventory.fault)
    _check_driver(inventory, _LEAST_CUDA)
    if len(faults := _faults(settings, inventory.gpus, need=0)) == len(inventory.gpus):
        raise StartupError(" ".join(faults.values()))


def _check_driver(inventory: Inventory, needed: int) -> None:
    """Within a major version, CUDA's libraries run on older drivers."""
    major, minor = inventory.cuda
    if major < needed:
        raise StartupError(f"The NVIDIA driver is too old: it runs CUDA {major}.{minor}, and {needed}.0 is needed.")


def _check_software(settings: Settings, inventory: Inventory | None, ranks: int) -> None:
    """With no inventory, for Triton's interpreter."""
    if settings.quantization == "wint4":
        raise StartupError("--quantization wint4 has no GPU kernels; wint8 has.")
    if settings.ops == "reference":
        if settings.tensor_library == "torch":
            raise StartupError("--ops reference is written in Paddle, so --tensor-library cannot be torch.")
        settings = settings.changed(tensor_library="paddle")
    build = choose_build(settings, cuda=inventory is not None or settings.ops == "reference")
    if ranks > 1 and build.library != "paddle":
        raise StartupError("A tensor-parallel size above 1 runs on paddle.distributed, and so not through torch.")
    if settings.ops == "tuned":
        check_triton()
    if inventory is not None and build.cuda:
        _check_driver(inventory, build.cuda[0])


def _place(workers: Sequence[Settings], checkpoint: Checkpoint, gpus: Sequence[Gpu]) -> list[Settings]:
    """Each rank goes to the GPU with the fewest. Those on one GPU get what they need, and equal parts of the rest."""
    needs = [gpu_rank_bytes(checkpoint, worker) for worker in workers]
    sizes = [worker.tensor_parallel_size for worker in workers]
    faults = _faults(workers[0], gpus, max(needs))
    room = {gpu: _room(workers[0], gpu) for gpu in gpus if gpu not in faults}
    if len(room) < max(sizes):
        lack = [f"A worker of {max(sizes)} ranks needs as many GPUs, and {len(room)} can be used."] if room else []
        raise StartupError(" ".join([*lack, *faults.values()]))

    tenants: defaultdict[Gpu, list[int]] = defaultdict(list)  # the needs of the ranks on each
    places: dict[int, list[Gpu]] = {}
    for at in sorted(range(len(workers)), key=lambda at: -sizes[at]):
        # Whole GiB, so that GPUs which are as good as equal go in their order, and a group gets neighbours.
        places[at] = sorted(room, key=lambda gpu: (len(tenants[gpu]), -(room[gpu] >> 30)))[: sizes[at]]
        for gpu in places[at]:
            tenants[gpu].append(needs[at])
    for gpu, there in tenants.items():
        if sum(there) > room[gpu]:
            raise StartupError(
                f"{len(there)} workers would share GPU {gpu.index} ({gpu.name}) and need {readable(sum(there))}, but "
                f"it has room for {readable(room[gpu])}. Run fewer (--prefill 0 leaves all to decode), lower "
                "--max-model-len, or pass --quantization wint8."
            )
    for reason in faults.values():
        log.warning("%s It is left out.", reason)

    def share(at: int, gpu: Gpu) -> float:
        return (needs[at] + (room[gpu] - sum(tenants[gpu])) // len(tenants[gpu])) / gpu.total

    return [
        worker.changed(
            gpu_ids=[gpu.index for gpu in places[at]], gpu_memory_utilization=min(share(at, gpu) for gpu in places[at])
        )
        for at, worker in enumerate(workers)
    ]


def _room(settings: Settings, gpu: Gpu) -> int:
    """The default share yields to what else is on the GPU, such as a desktop."""
    share = int(settings.gpu_memory_utilization * gpu.total)
    return share if "gpu_memory_utilization" in settings.model_fields_set else min(share, gpu.free)


def _faults(settings: Settings, gpus: Sequence[Gpu], need: int) -> dict[Gpu, str]:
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
    room = _room(settings, gpu)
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
