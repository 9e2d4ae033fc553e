"""The model as the engine of a group sees it."""

import weakref

from cleave.checkpoint.config import ModelConfig
from cleave.engine.ranks.batches import pack_batch
from cleave.engine.ranks.followers import Followers
from cleave.models.base import Decoder
from cleave.ops.base import Batch, Floats, Ops, Tensor
from cleave.v1.preprocessor_pb2 import Pixels
from cleave.v1.ranks_pb2 import RankOrder


class Leader(Decoder):
    """Rank 0's share, whose calls the followers make too."""

    def __init__(self, config: ModelConfig, model: Decoder, ops: Ops, followers: Followers) -> None:
        self.layout = model.layout
        self._config, self._model, self._ops, self._followers = config, model, ops, followers
        weakref.finalize(self, followers.dismiss)  # for a `cleave.LLM` that is dropped without being closed

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        with self._followers.in_step():
            self._followers.order(RankOrder(forward=pack_batch(batch)))
            return self._model.forward(batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        if not self._config.generates:
            return self._model.logits(hidden)  # which refuses, and leaves the ranks in step
        with self._followers.in_step():
            self._followers.order(RankOrder(logits=self._ops.tensors.rows(hidden)))
            return self._model.logits(self._ops.gather(hidden, self._config.hidden_size))

    def encode_media(self, pixels: Pixels) -> Floats:
        return self._model.encode_media(pixels)
