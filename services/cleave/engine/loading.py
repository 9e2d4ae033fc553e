"""Loads a checkpoint into a warm engine."""

import logging
from contextlib import ExitStack

from cleave.adapters.named import about, named_adapters
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.split import check_split
from cleave.engine.base import Engine
from cleave.engine.encoder import EncoderEngine
from cleave.engine.paged import PagedEngine
from cleave.engine.ranks.followers import Followers
from cleave.engine.ranks.leader import Leader
from cleave.engine.ranks.part import Part, load_part
from cleave.engine.sequence import Sequence
from cleave.errors import AdapterLost
from cleave.models.base import Decoder, Encoder
from cleave.resources.kv_blocks import pool_blocks
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job

log = logging.getLogger(__name__)


def load_engine(settings: Settings, checkpoint: Checkpoint, role: str) -> Engine:
    """With several ranks, this process is the first, and the others end when the engine is closed."""
    check_split(checkpoint.config, settings.tensor_parallel_size)
    with ExitStack() as held:
        followers = held.enter_context(Followers(settings, role)) if settings.tensor_parallel_size > 1 else None
        part = load_part(settings, checkpoint, role, followers.connect() if followers else None)
        engine: Engine
        if isinstance(part.model, Encoder):
            engine = EncoderEngine(settings, checkpoint, part.fingerprint, part.model, part.ops.tensors)
        else:
            engine = _paged_engine(settings, checkpoint, part, part.model, followers, shared=role != "offline")
        held.callback(engine.adapters.close)
        _warm_up(engine, Job())
        _preload_adapters(settings, engine)
        if followers:
            followers.begin_serving()
        engine.held.push(held.pop_all())
    return engine


def _paged_engine(
    settings: Settings, checkpoint: Checkpoint, part: Part, model: Decoder, followers: Followers | None, *, shared: bool
) -> PagedEngine:
    ops, fingerprint = part.ops, part.fingerprint
    sampler = ops.sampler(checkpoint.config.vocab_size)  # first, as the pool takes the memory that is left
    blocks = pool_blocks(settings, checkpoint, model.layout, ops.device)
    memory = part.allocate(followers.agree(fingerprint, blocks) if followers else blocks, shared=shared)
    if followers:
        followers.add_shards(memory)
        model = Leader(checkpoint.config, model, ops, followers)
    return PagedEngine(settings, checkpoint, fingerprint, model, ops, memory, sampler)


def _preload_adapters(settings: Settings, engine: Engine) -> None:
    """One that does not fit stops the start. One whose files have gone since `cleave serve` read them fails alone."""
    last = None
    for name, adapter in named_adapters(settings).items():
        try:
            with about(name):
                engine.adapters.preload(adapter)
            last = adapter
        except AdapterLost as error:
            log.error("The adapter %s cannot be served: %s", name, error.message)
    if last is not None:
        _warm_up(engine, Job(adapter=last))


def _warm_up(engine: Engine, job: Job) -> None:
    """Compiles or loads the kernels and touches the weights, so that the first request does not."""
    for length in (min(8, engine.checkpoint.max_model_len), 1):
        sequence = Sequence(job, [0] * length)
        sequence.enters_cache, sequence.reads_logits = False, engine.checkpoint.config.generates
        engine.add(sequence)
        while engine.admit() or engine.step().busy:
            pass
        engine.remove(sequence)
