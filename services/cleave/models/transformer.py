"""What every generating family has: an embedding, its own layers, a final norm and a head."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.head import HEAD, TABLE, head_is_table
from cleave.checkpoint.source import Checkpoint
from cleave.errors import InvalidRequest
from cleave.models.base import Decoder
from cleave.models.layers import DecoderLayer, rms_norm
from cleave.models.rope import make_rotary
from cleave.models.weights import Linear, Weights
from cleave.ops.base import Batch, CacheSpec, Forward, Ints, KVLayout, Rotary, Tensor, Weight
from cleave.settings import Settings


class Transformer(Decoder):
    # Where the text model's tensors may be. The empty prefix is a model saved without its head.
    prefixes: tuple[str, ...] = ("model", "")
    embedding_scale = 1.0

    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: Settings) -> None:
        self.config = config = checkpoint.config
        self.layout = KVLayout([self.cache_spec(weights, index) for index in range(config.layers)], settings.block_size)
        self._ops, text = weights.ops, weights.under_any(*self.prefixes)
        # Of two tied tensors, a checkpoint may keep either.
        only_head = config.tied is not False and TABLE not in text and HEAD in weights
        table = "lm_head" if only_head else f"{text.prefix}embed_tokens"
        self._embedding = weights.table(table, config.vocab_size, config.hidden_size)
        self._layers = [self.make_layer(text.under(f"layers.{index}"), index) for index in range(config.layers)]
        self._norm = rms_norm(text.under("norm"), config.hidden_size, config.norm_eps)
        self._head = _head(config, weights, table, self._embedding)
        # One pass without adapters and one with, each beside what it was captured for.
        self._captured: dict[bool, tuple[Tensor, object, Forward]] = {}

    @abstractmethod
    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        """`weights` are the layer's own."""

    def cache_spec(self, weights: Weights, index: int) -> CacheSpec:
        """Of this rank's heads in one layer."""
        return CacheSpec(len(weights.sharding.heads(self.config.kv_heads)), self.config.head_size)

    @cached_property
    def rotary(self) -> Rotary:
        """One for all layers, which then share its cosines and sines."""
        return make_rotary(self.config)

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        adapted = batch.adapters is not None
        known, reach = self._captured.get(adapted), self.lora.reach if adapted else None
        if known is None or known[0] is not cache or known[1] != reach:
            known = self._captured[adapted] = cache, reach, self._ops.capture(lambda batch: self._run(batch, cache))
        return known[2](batch)

    def logits(self, hidden: Tensor, adapters: Ints | None = None) -> Tensor:
        if self._head is None:
            raise InvalidRequest("This model only makes embeddings.", param="model")
        if adapters is None:
            return self._head(hidden)
        with self.lora.applying(Batch.of_rows(self._ops.tensors.rows(hidden), adapters)):
            return self._head(hidden)

    def _run(self, batch: Batch, cache: Tensor) -> Tensor:
        x = self._ops.embed(self._embedding, batch, self.embedding_scale)
        with self.lora.applying(batch):
            for layer in self._layers:
                x = layer(x, cache, batch)
        return self._norm(self._ops.outputs(x, batch))


def _head(config: ModelConfig, weights: Weights, table: str, embedding: Weight) -> Linear | None:
    if not config.generates:
        return None
    shape = config.vocab_size, config.hidden_size
    if config.tied is not False and head_is_table(weights.stored):
        return weights.tied_head(table, embedding, *shape)
    if config.tied and weights.stored[HEAD].shape == shape:  # a tied head may lie as the table does, in Paddle too
        weights = replace(weights, transposed=False)
    return weights.column_parallel("lm_head", *shape)
