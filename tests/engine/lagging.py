"""The CPU's model made to act as a GPU does: work runs in order, and as late as it possibly can."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from cleave.engine.paged import PagedEngine
from cleave.engine.sampling.host import choose
from cleave.errors import CleaveError
from cleave.ops.base import DeviceSampler
from cleave.settings import Settings
from tests.engine.jobs import load


class Lagging(DeviceSampler):
    """Plays the model, its `Ops`, their tensors and the sampler. A tensor is a future array."""

    rows, slots = 5, 3

    def __init__(self, engine):
        runner = engine._runner
        self.layout, self.tensors = runner.model.layout, self
        self.batches, self.idle = [], 0  # `idle` counts the forward passes that found nothing queued before them
        self._model, self._tensors, self._cache = runner.model, runner.ops.tensors, runner.cache
        self._queue, self._drawn = deque(), np.zeros(self.slots, np.int32)
        self._hidden = np.zeros((4096, engine.checkpoint.config.hidden_size), np.float32)

    def later(self, work):
        self._queue.append((future := Future(), work))
        return future

    def wait(self, future):
        while not future.done():
            first, work = self._queue.popleft()
            first.set_result(work())
        return future.result()

    def fence(self):
        mark = self.later(lambda: None)
        return lambda: self.wait(mark)

    def kv_cache(self, memory, layout):
        return self._cache

    def from_numpy(self, array):
        return self.later(lambda: array)

    def to_numpy(self, tensor):
        return self.wait(tensor)

    def outputs(self, x, batch):
        return self.later(lambda: x.result()[batch.output_rows])

    def forward(self, batch, cache):
        def run():
            ids = batch.token_ids
            known = replace(batch, token_ids=np.where(ids < 0, self._drawn[np.maximum(-1 - ids, 0)], ids))
            hidden = self._hidden[: len(batch.output_rows)]  # the next step overwrites it
            hidden[:] = self._tensors.to_numpy(self._model.forward(known, cache))
            return hidden

        self.batches.append(batch)
        self.idle += not self._queue
        return self.later(run)

    def logits(self, hidden, adapters=None):
        tensors, logits = self._tensors, self._model.logits
        return self.later(lambda: np.array(tensors.to_numpy(logits(tensors.from_numpy(hidden.result()), adapters))))

    def begin(self, logits, asks):
        def answer(row, rules, slot):
            try:
                drawn = choose(logits.result()[row].copy(), rules)
            except CleaveError as error:
                return error
            if slot >= 0:
                self._drawn[slot] = drawn.token_id
            return drawn

        assert len(asks) <= self.rows
        answers = self.later(lambda: [answer(*ask) for ask in asks])
        return lambda: self.wait(answers)


def load_lagging(folder, **flags):
    """A LocalEngine with overlap scheduling, with its device as `.device`."""
    local = load(folder, **flags)
    plain, device = local.engine, Lagging(local.engine)
    memory = SimpleNamespace(
        blocks=plain.memory.blocks,
        layout=plain.memory.layout,
        mark=lambda: SimpleNamespace(wait=device.fence()),
        own=plain.memory.own,
        copy_block=lambda source, target: device.later(lambda: plain.memory.copy_block(source, target)),
    )
    engine = PagedEngine(Settings(**flags), plain.checkpoint, plain.fingerprint, device, device, memory, device)
    local._engine = local._streams._engine = engine
    local.device = device
    return local
