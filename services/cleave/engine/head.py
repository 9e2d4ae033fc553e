"""A step without a forward pass, for sequences whose last token prefill has run: only the head is left of it."""

import numpy as np

from cleave.engine.step import Step
from cleave.ops.base import Tensor


class HeadStep(Step):
    """Each chunk is one token, of a sequence with a `last_state`."""

    def _forward(self) -> Tensor:
        states = [np.frombuffer(chunk.sequence.last_state, np.float32) for chunk in self.chunks]
        return self._runner.ops.tensors.from_numpy(np.stack(states))
