"""Settles whether this host's workers run on CPUs or GPUs, which GPUs each gets, and how much of their memory."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.split import check_split
from cleave.errors import StartupError
from cleave.resources.builds import check_triton, choose_build, interpreting
from cleave.resources.gpu_shares import Tenant, gpu_faults, share_gpus
from cleave.resources.inventory import Gpu, Inventory, take_inventory
from cleave.resources.memory import ModelWorkers, fit_together, gpu_rank_bytes, kv_pool_bytes
from cleave.settings import Settings

log = logging.getLogger(__name__)

_LEAST_CUDA = 12  # Triton's machine code loads on no older driver


@dataclass(frozen=True, eq=False)
class WantedWorkers:
    settings: Settings
    checkpoint: Checkpoint
    sizes: Sequence[int]  # each worker's ranks
    own_share: bool = False  # its --gpu-memory-utilization is not the one that all models divide
    label: str = ""  # what a message about it begins with

    def on(self, device: str) -> list[Settings]:
        return [self.settings.changed(device=device, tensor_parallel_size=size) for size in self.sizes]


def allot(settings: Settings, checkpoint: Checkpoint, sizes: Sequence[int]) -> list[Settings]:
    """The settings of workers with so many ranks each. Refuses what cannot fit; the weights need not be here yet."""
    return list(allot_together([WantedWorkers(settings, checkpoint, sizes)])[0].workers)


def allot_together(models: Sequence[WantedWorkers], running: Sequence[ModelWorkers] = ()) -> Sequence[ModelWorkers]:
    """The same for several models, which divide what those `running` have left."""
    taken: defaultdict[int, float] = defaultdict(float)
    for worker in (worker for model in running for worker in model.workers if worker.device == "gpu"):
        for index in worker.gpu_ids:
            taken[index] += worker.gpu_memory_utilization
    inventory_of = cache(take_inventory)
    tenants: dict[WantedWorkers, list[Tenant]] = {}
    for model in models:
        try:
            for size in model.sizes:
                check_split(model.checkpoint.config, size)
            kv_pool_bytes(model.checkpoint, model.settings)
        except StartupError as error:
            raise StartupError(model.label + error.message) from None
        if wanting := _tenants(model, inventory_of, taken):
            tenants[model] = wanting
    workers = _placed(tenants, taken)
    devices = ["gpu" if interpreting() and model.settings.device == "gpu" else "cpu" for model in models]
    return fit_together(
        [
            ModelWorkers(model.checkpoint, workers.get(model) or model.on(device))
            for model, device in zip(models, devices, strict=True)
        ],
        running,
    )


def _placed(
    tenants: dict[WantedWorkers, list[Tenant]], taken: Mapping[int, float]
) -> dict[WantedWorkers, list[Settings]]:
    """While the GPUs are too few, the last model that does not insist on them goes to the CPUs."""
    while tenants:
        try:
            placed = iter(share_gpus([tenant for own in tenants.values() for tenant in own], taken))
            return {model: [next(placed) for _ in own] for model, own in tenants.items()}
        except StartupError as error:
            last = max(reversed(tenants), key=lambda model: model.settings.device != "gpu")
            _give_up(last, error)
            del tenants[last]
    return {}


def _tenants(
    model: WantedWorkers, inventory_of: Callable[[tuple[int, ...]], Inventory], taken: Mapping[int, float]
) -> list[Tenant]:
    """None of them, unless it can run on this host's GPUs."""
    settings, insists = model.settings, model.settings.device == "gpu"
    if settings.device == "cpu" or (interpreting() and not insists):
        return []
    inventory = None if interpreting() else inventory_of(settings.gpu_ids)
    if inventory == Inventory():
        if insists:
            raise StartupError(
                f"{model.label}--device gpu finds no NVIDIA GPU: there is none, it has no driver, or "
                "CUDA_VISIBLE_DEVICES hides it."
            )
        return []
    try:
        if inventory is not None:
            _check_hardware(settings, inventory)
        _check_software(settings, inventory, max(model.sizes))
        return [] if inventory is None else _on_usable(model, [_before(gpu, taken) for gpu in inventory.gpus])
    except StartupError as error:
        _give_up(model, error)
        return []


def _give_up(model: WantedWorkers, error: StartupError) -> None:
    if model.settings.device == "gpu":
        raise StartupError(f"{model.label}--device gpu cannot be used. {error.message}") from None
    log.warning(
        "%sRunning on CPUs, as no GPU can be used. %s (--device cpu skips this check.)", model.label, error.message
    )


def _before(gpu: Gpu, taken: Mapping[int, float]) -> Gpu:
    """As it was before the running workers took their shares."""
    return gpu.model_copy(update={"free": min(gpu.total, gpu.free + int(taken.get(gpu.index, 0) * gpu.total))})


def _on_usable(model: WantedWorkers, gpus: Sequence[Gpu]) -> list[Tenant]:
    workers, ranks = model.on("gpu"), max(model.sizes)
    needs = [gpu_rank_bytes(model.checkpoint, worker) for worker in workers]
    faults = gpu_faults(workers[0], gpus, max(needs))
    usable = [gpu for gpu in gpus if gpu not in faults]
    if len(usable) < ranks:
        lack = [f"A worker of {ranks} ranks needs as many GPUs, and {len(usable)} can be used."] if usable else []
        raise StartupError(" ".join([*lack, *faults.values()]))
    for reason in faults.values():
        log.warning("%s%s It is left out.", model.label, reason)
    grows = model.checkpoint.config.causal and model.settings.kv_cache_memory_bytes is None
    return [Tenant(worker, need, usable, grows, model.own_share) for worker, need in zip(workers, needs, strict=True)]


def _check_hardware(settings: Settings, inventory: Inventory) -> None:
    """Comes first, since no package would mend these."""
    if inventory.fault:
        raise StartupError(inventory.fault)
    _check_driver(inventory, _LEAST_CUDA)
    if len(faults := gpu_faults(settings, inventory.gpus, need=0)) == len(inventory.gpus):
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
