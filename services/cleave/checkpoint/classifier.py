"""Whether a model is a reranker or a classifier, and what its outputs mean."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.embedding import module_config, read_modules
from cleave.checkpoint.files import Section, parse, read_json
from cleave.errors import StartupError

LabelActivation = Literal["identity", "sigmoid", "softmax"]

_ACTIVATIONS: dict[str, LabelActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_PROBLEMS: dict[str, LabelActivation] = {"regression": "identity", "multi_label_classification": "sigmoid"}


@dataclass(frozen=True)
class Classifier:
    labels: tuple[str, ...]  # a reranker has one
    activation: LabelActivation
    # For a language model as a classifier: the tokens whose logits are its outputs, by spelling or id.
    tokens: tuple[str | int, ...] = ()
    contrast: bool = False  # the one output is the second token's logit less the first's
    qwen3_prompt: bool = False  # it was trained on Qwen3-Reranker's prompt


class _CrossEncoder(Section):
    activation_fn: str = ""


class _Fields(Section):
    id2label: dict[NonNegativeInt, str] = Field(default_factory=dict)
    num_labels: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    problem_type: str = ""
    sentence_transformers: _CrossEncoder = _CrossEncoder()
    sbert_ce_default_activation_function: str = ""
    # vLLM's, for --hf-overrides:
    classifier_from_token: tuple[str, ...] = ()
    method: Literal["from_2_way_softmax", "no_post_processing"] = "from_2_way_softmax"
    is_original_qwen3_reranker: bool = False


class _LogitScore(Section):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def implied_overrides(model: str, raw: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-Reranker's config.json is that of a chat model. Only its name tells the two apart."""
    if raw.get("model_type") != "qwen3" or not re.search(r"qwen3.rerank", PurePath(model).name, re.IGNORECASE):
        return {}
    if raw.get("architectures") == ["Qwen3ForSequenceClassification"]:
        return {"is_original_qwen3_reranker": True}
    return {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }


def read_classifier(folder: Path, config: ModelConfig) -> Classifier | None:
    modules = read_modules(folder) or {}
    if not config.classifies and "LogitScore" not in modules:
        return None
    if unknown := modules.keys() - {"Transformer", "LogitScore"}:
        raise StartupError(f"modules.json: the module {min(unknown)!r} is not supported in a classifier.")
    fields = parse(_Fields, config.text)
    tokens: tuple[str | int, ...] = fields.classifier_from_token
    contrast = bool(tokens) and fields.method == "from_2_way_softmax"
    if "LogitScore" in modules and not tokens:
        name = f"{modules['LogitScore']}/config.json"
        score = parse(_LogitScore, module_config(folder, name), name)
        tokens = tuple(token for token in (score.false_token_id, score.true_token_id) if token is not None)
        contrast = len(tokens) == 2
    if tokens and not config.causal:
        raise StartupError("Only a causal language model can classify by its tokens' logits.")
    if contrast and len(tokens) != 2:
        raise StartupError('config.json: classifier_from_token must be two tokens, such as ["no", "yes"].')
    if tokens:
        labels = tuple(map(str, tokens[contrast:]))
        activation: LabelActivation = "sigmoid" if len(labels) == 1 else "softmax"
    else:
        count = fields.num_labels or len(fields.id2label) or 2
        labels = tuple(fields.id2label.get(index, f"LABEL_{index}") for index in range(count))
        activation = _activation(folder, fields, count)
    return Classifier(labels, activation, tokens, contrast, fields.is_original_qwen3_reranker)


def _activation(folder: Path, fields: _Fields, labels: int) -> LabelActivation:
    """sentence-transformers has kept a cross-encoder's own in three places."""
    file = "config_sentence_transformers.json"
    named = (
        parse(_CrossEncoder, read_json(folder / file) or {}, file).activation_fn
        or fields.sentence_transformers.activation_fn
        or fields.sbert_ce_default_activation_function
    ).rpartition(".")[2]
    if named and named not in _ACTIVATIONS:
        raise StartupError(f"The cross-encoder's activation {named!r} is not supported.")
    return _ACTIVATIONS.get(named) or _PROBLEMS.get(fields.problem_type) or ("sigmoid" if labels == 1 else "softmax")
