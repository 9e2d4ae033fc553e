"""What the engine asks of a model."""

from abc import ABC, abstractmethod

from cleave.errors import InvalidRequest
from cleave.models.lora import LoadedAdapter, LoraLayers
from cleave.ops.base import Batch, Floats, Ints, KVLayout, Tensor
from cleave.v1.preprocessor_pb2 import Pixels


class Adaptable:
    lora: LoraLayers

    def place_adapter(self, slot: int, loaded: LoadedAdapter) -> None:
        """In place of the one that has the slot."""
        self.lora.place(slot, loaded)


class Decoder(Adaptable, ABC):
    """A causal model with a paged KV cache."""

    layout: KVLayout  # of this rank's heads

    @abstractmethod
    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Writes the batch's KV, and gives the final hidden states [output rows, hidden]."""

    @abstractmethod
    def logits(self, hidden: Tensor, adapters: Ints | None = None) -> Tensor:
        """[rows, vocabulary]. `adapters` are those of the rows, as a `Batch` has them."""

    def encode_media(self, pixels: Pixels) -> Floats:
        """The embeddings [media rows, hidden] of one image or video."""
        raise InvalidRequest("This model takes only text.", param="messages")


class Encoder(Adaptable, ABC):
    """A model that reads each sequence whole, and can only be pooled."""

    @abstractmethod
    def forward(self, batch: Batch, segment_ids: Ints) -> Tensor:
        """The final hidden states [rows, hidden] of whole sequences. A row's segment is 1 in a pair's second text."""
