"""What the engine asks of a model."""

from abc import ABC, abstractmethod

from cleave.errors import InvalidRequest
from cleave.ops.base import Batch, Floats, Ints, KVLayout, Tensor
from cleave.v1.preprocessor_pb2 import Pixels


class Decoder(ABC):
    """A causal model with a paged KV cache."""

    layout: KVLayout  # of this rank's heads

    @abstractmethod
    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Writes the batch's KV, and gives the final hidden states [output rows, hidden]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary]"""

    def encode_media(self, pixels: Pixels) -> Floats:
        """The embeddings [media rows, hidden] of one image or video."""
        raise InvalidRequest("This model takes only text.", param="messages")


class Encoder(ABC):
    """A model that reads each sequence whole, and can only be pooled."""

    @abstractmethod
    def forward(self, batch: Batch, segment_ids: Ints) -> Tensor:
        """The final hidden states [rows, hidden] of whole sequences. A row's segment is 1 in a pair's second text."""
