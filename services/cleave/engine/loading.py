"""Loads a checkpoint into a warm engine."""

from cleave.checkpoint.memory import check_fit
from cleave.checkpoint.source import Checkpoint, open_checkpoint
from cleave.engine.ahead import AheadEngine
from cleave.engine.base import Engine
from cleave.engine.encoder import EncoderEngine
from cleave.engine.paged import PagedEngine
from cleave.engine.sequence import Sequence
from cleave.kv.allocation import allocate_memory
from cleave.kv.sizing import pool_blocks
from cleave.models.base import Encoder
from cleave.models.loading import load_model
from cleave.ops.base import Floats
from cleave.ops.choose import make_ops
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job


def open_weights(settings: Settings) -> Checkpoint:
    """For a worker. A model that cannot fit is refused before it is downloaded."""
    check_fit(open_checkpoint(settings, weights=False), settings, workers=1)
    return open_checkpoint(settings, weights=True)


def load_engine(settings: Settings, checkpoint: Checkpoint, role: str) -> Engine:
    ops = make_ops(settings, checkpoint.key, role=role)
    model = load_model(checkpoint, ops, settings, progress=role == "offline")
    fingerprint = f"{checkpoint.key}/{settings.quantization or 'unquantized'}/{ops.variant}"
    engine: Engine
    if isinstance(model, Encoder):
        engine = EncoderEngine(settings, checkpoint, fingerprint, model, ops.tensors)
    else:
        layout = model.layout
        fingerprint += f"/kv{layout.layers}x{layout.kv_heads}x{layout.head_size}x{layout.block_size}"
        sampler = ops.sampler(checkpoint.config.vocab_size)  # first, as the pool takes the memory that is left
        blocks = pool_blocks(settings, checkpoint, layout, ops.device)
        memory = allocate_memory(layout, blocks, ops.device, shared=role == "prefill")
        if sampler is None:
            engine = PagedEngine(settings, checkpoint, fingerprint, model, ops.tensors, memory)
        else:
            engine = AheadEngine(settings, checkpoint, fingerprint, model, ops, memory, sampler)
    _warm_up(engine)
    return engine


class _Rehearsal(Sequence):
    enters_cache = False

    def read(self, position: int, output: Floats) -> bool:
        return True


def _warm_up(engine: Engine) -> None:
    """Compiles or loads the kernels and touches the weights, so that the first request does not."""
    for length in (min(8, engine.checkpoint.max_model_len), 1):
        sequence = _Rehearsal(Job(), [0] * length, lambda _: None)
        sequence.reads_logits = engine.checkpoint.config.generates
        engine.add(sequence)
        while sequence.remaining:
            engine.step()
        engine.remove(sequence)
