"""What every rank loads, be it alone, the first of a group or a follower."""

from dataclasses import dataclass

from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.split import heads_of
from cleave.engine.fingerprint import worker_fingerprint
from cleave.kv.allocation import allocate_memory
from cleave.kv.memory import KVMemory
from cleave.models.base import Decoder, Encoder
from cleave.models.loading import load_model
from cleave.ops.base import Ops
from cleave.ops.group import Group
from cleave.resources.backend import make_ops
from cleave.resources.builds import interpreting
from cleave.settings import Settings
from cleave.v1.ranks_pb2 import RankStart


@dataclass(frozen=True)
class Part:
    ops: Ops
    model: Decoder | Encoder
    fingerprint: str
    first_head: int

    def allocate(self, blocks: int, *, shared: bool) -> KVMemory:
        assert isinstance(self.model, Decoder)
        return allocate_memory(self.model.layout, blocks, self.ops.device, first_head=self.first_head, shared=shared)


def load_part(settings: Settings, checkpoint: Checkpoint, role: str, group: Group | None) -> Part:
    config, (rank, size) = checkpoint.config, (group.rank, group.size) if group else (0, 1)
    ops = make_ops(settings, checkpoint.key, role=role, group=group)
    model = load_model(checkpoint, ops, settings, progress=role == "offline" and rank == 0)
    fingerprint = worker_fingerprint(settings, checkpoint, ops.variant)
    return Part(ops, model, fingerprint, heads_of(config.kv_heads, rank, size).start)


def uses_nccl(settings: Settings) -> bool:
    return settings.device == "gpu" and not (settings.ops == "tuned" and interpreting())


def join_group(settings: Settings, start: RankStart) -> Group:
    from cleave.ops.group_paddle import PaddleGroup  # a worker of one rank can do without Paddle

    gpu = settings.gpu_of(start.rank) if uses_nccl(settings) else None
    return PaddleGroup(start.rank, settings.tensor_parallel_size, start.store_port, start.group_number, gpu)
