"""The model as the engine of a group sees it."""

import weakref

from cleave.checkpoint.config import ModelConfig
from cleave.engine.ranks.batches import pack_batch
from cleave.engine.ranks.followers import Followers
from cleave.models.base import Decoder
from cleave.models.lora import LoadedAdapter
from cleave.ops.base import Batch, Floats, Ints, Ops, Tensor
from cleave.v1.preprocessor_pb2 import Pixels
from cleave.v1.ranks_pb2 import RankAdapter, RankOrder


class Leader(Decoder):
    """Rank 0's share, whose calls the followers make too."""

    def __init__(self, config: ModelConfig, model: Decoder, ops: Ops, followers: Followers) -> None:
        self.layout, self.lora = model.layout, model.lora
        self._config, self._model, self._ops, self._followers = config, model, ops, followers
        weakref.finalize(self, followers.dismiss)  # for a `cleave.LLM` that is dropped without being closed

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        with self._followers.in_step():
            self._followers.order(RankOrder(forward=pack_batch(batch)))
            return self._model.forward(batch, cache)

    def logits(self, hidden: Tensor, adapters: Ints | None = None) -> Tensor:
        if not self._config.generates:
            return self._model.logits(hidden)  # which refuses, and leaves the ranks in step
        with self._followers.in_step():
            runs = () if adapters is None else adapters.ravel().tolist()
            self._followers.order(RankOrder(logits=self._ops.tensors.rows(hidden), adapters=runs))
            return self._model.logits(self._ops.gather(hidden, self._config.hidden_size), adapters)

    def place_adapter(self, slot: int, loaded: LoadedAdapter) -> None:
        """The followers read the copy that this rank has just used, and the next step waits for them."""
        with self._followers.in_step():
            self._followers.order(RankOrder(place=RankAdapter(slot=slot, adapter=loaded.adapter)))
            self._model.place_adapter(slot, loaded)

    def encode_media(self, pixels: Pixels) -> Floats:
        return self._model.encode_media(pixels)
