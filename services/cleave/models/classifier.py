"""The head of a reranker or a classifier. It sees one row of a sequence, so it runs on the host, in float64."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.classifier import Classifier, LabelActivation
from cleave.checkpoint.head import HEAD, TABLE
from cleave.checkpoint.shards import Stored, find_tensor, list_tensors
from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.text.tokenizer import load_tokenizer

Array = NDArray[Any]

# Each encoder's two linear layers, with a tanh between them.
_ENCODER_LAYERS = {"bert": ("bert.pooler.dense", "classifier")}
_ROBERTA_LAYERS = ("classifier.dense", "classifier.out_proj")
_ACTIVATIONS: dict[LabelActivation, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x)),
}


class ClassifierHead:
    def __init__(self, checkpoint: Checkpoint, classifier: Classifier) -> None:
        self.labels = classifier.labels
        self._activation = _ACTIVATIONS[classifier.activation]
        stored, config, count = list_tensors(checkpoint.shards), checkpoint.config, len(classifier.labels)
        hidden = config.hidden_size
        self._pooler: tuple[Array, Array] | None = None
        if not config.causal:
            pooler, output = _ENCODER_LAYERS.get(config.model_type, _ROBERTA_LAYERS)
            self._pooler = _linear(stored, pooler, hidden, hidden)
            self._output = _linear(stored, output, count, hidden)
        elif classifier.tokens and "score.weight" not in stored:
            self._output = _token_rows(checkpoint, classifier, stored), np.zeros(count)
        else:
            self._output = _linear(stored, "score", count, hidden)

    def __call__(self, state: Array, *, activate: bool) -> Array:
        """From one hidden state to a number for each label."""
        if self._pooler is not None:
            state = np.tanh(_apply(*self._pooler, state))
        logits = _apply(*self._output, state)
        return self._activation(logits) if activate else logits


def _apply(weight: Array, bias: Array, x: Array) -> Array:
    """Not by BLAS, whose order of summing depends on its threads."""
    y: Array = np.einsum("oi,i->o", weight, x.astype(float)) + bias
    return y


def _linear(stored: Mapping[str, Stored], name: str, outputs: int, inputs: int) -> tuple[Array, Array]:
    weight = find_tensor(stored, f"{name}.weight", outputs, inputs).read()
    bias = find_tensor(stored, f"{name}.bias", outputs).read() if f"{name}.bias" in stored else np.zeros(outputs)
    return weight.astype(float), bias.astype(float)


def _token_rows(checkpoint: Checkpoint, classifier: Classifier, stored: Mapping[str, Stored]) -> Array:
    """The language model's own head, cut down to the classifier's tokens."""
    config, tokenizer, name = checkpoint.config, load_tokenizer(checkpoint), HEAD
    if HEAD not in stored and config.tied is not False:
        name = next((name for name in stored if name.endswith(TABLE)), HEAD)
    matrix, rows = find_tensor(stored, name, config.vocab_size, config.hidden_size), []
    for token in classifier.tokens:
        token_id = tokenizer.token_id(token) if isinstance(token, str) else token
        if token_id is None or token_id >= config.vocab_size:
            raise StartupError(f"The model scores by the token {token!r}, which is not in its vocabulary.")
        rows.append(matrix.at(token_id).read().astype(float))
    return np.diff(rows, axis=0) if classifier.contrast else np.array(rows)
