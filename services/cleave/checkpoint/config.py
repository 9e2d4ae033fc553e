"""What config.json says of a model, in the spellings of old and new transformers and of Baidu's own releases."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cleave.checkpoint.files import Section, parse, without_nulls
from cleave.errors import StartupError


@dataclass(frozen=True)
class Architecture:
    """What front ends know of a family. `defaults` stand for the fields that its config.json may leave out."""

    defaults: dict[str, Any] = field(default_factory=dict)
    causal: bool = True
    vision: bool = False
    after_padding: bool = False  # positions count on from the padding token's id, as in fairseq


_BERT = {"layer_norm_eps": 1e-12, "hidden_act": "gelu"}
_FAIRSEQ = Architecture(_BERT | {"pad_token_id": 1}, causal=False, after_padding=True)
_ERNIE = {"rope_theta": 500_000.0, "rms_norm_eps": 1e-5}

ARCHITECTURES = {
    "bert": Architecture(_BERT, causal=False),
    "ernie4_5": Architecture(_ERNIE | {"head_dim": 128}),
    "ernie4_5_moe": Architecture(_ERNIE),
    "ernie4_5_moe_vl": Architecture(_ERNIE, vision=True),
    "ernie4_5_vl_moe": Architecture(_ERNIE, vision=True),
    "granitemoe": Architecture(),
    "idefics3": Architecture(vision=True),
    "llama": Architecture(),
    "mpnet": _FAIRSEQ,
    "qwen2": Architecture(),
    "qwen2_5_vl": Architecture({"rope_theta": 1_000_000.0, "rms_norm_eps": 1e-5}, vision=True),
    "qwen3": Architecture({"head_dim": 128}),
    "qwen3_moe": Architecture(),
    "roberta": _FAIRSEQ,
    "smollm3": Architecture({"rope_theta": 2_000_000.0}),
    "smolvlm": Architecture(vision=True),
    "xlm-roberta": _FAIRSEQ,
}

_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Rope(Section):
    """The rotary embedding's base, and how its frequencies are stretched for long contexts."""

    rope_type: Annotated[
        Literal["default", "mrope", "linear", "llama3", "yarn"],
        Field(validation_alias=AliasChoices("rope_type", "type")),
    ] = "default"
    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    mrope_section: tuple[int, ...] = ()
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.factor is None and self.rope_type in ("linear", "llama3", "yarn"):
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.factor not in (None, 1) and "rope_type" not in self.model_fields_set:
            raise ValueError("a factor needs a rope_type, such as yarn")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class _Shape(Section):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    hidden_act: Literal["silu", "swish", "swiglu", "gelu", "gelu_new", "gelu_pytorch_tanh"] = "silu"
    norm_eps: Annotated[PositiveFloat, Field(validation_alias=AliasChoices("rms_norm_eps", "layer_norm_eps"))] = 1e-6
    use_sliding_window: bool = False
    sliding_window: int | None = None
    tie_word_embeddings: bool | None = None
    rope_scaling: dict[str, Any] = Field(default_factory=dict)
    rope_parameters: dict[str, Any] = Field(default_factory=dict)


class _Padding(Section):
    pad_token_id: NonNegativeInt


class _Header(Section):
    model_type: str
    architectures: tuple[str, ...] = ()
    text_config: dict[str, Any] = Field(default_factory=dict)
    quantization_config: dict[str, Any] = Field(default_factory=dict)
    quantization: dict[str, Any] | str = ""
    tie_word_embeddings: bool | None = None
    dtype: Annotated[str, Field(validation_alias=AliasChoices("dtype", "torch_dtype"))] = "bfloat16"


@dataclass(frozen=True)
class ModelConfig:
    """A model's kind, and the shape of its text model."""

    model_type: str
    causal: bool  # it has a KV cache
    generates: bool  # it has an output head
    classifies: bool  # it was saved for sequence classification, as rerankers are
    vision: bool
    dtype: str  # of the published weights
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    activation: Literal["silu", "gelu", "gelu_tanh"]
    positions: int  # max_position_embeddings
    padding_position: int | None  # where it is set, a sequence's positions begin after it
    context: int  # the longest sequence: `positions`, stretched by rotary scaling and cut to a sliding window
    rope: Rope
    tied: bool | None  # the embedding table may stand for a head that is not stored; None when it does not say
    raw: dict[str, Any] = field(repr=False)  # all of config.json
    text: dict[str, Any] = field(repr=False)  # the text model's fields, whether nested or flat, with defaults


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    header = parse(_Header, raw)
    architecture = _architecture(header)
    text = architecture.defaults | without_nulls(raw) | without_nulls(header.text_config)
    shape = parse(_Shape, text)
    heads, kv_heads = shape.num_attention_heads, shape.num_key_value_heads or shape.num_attention_heads
    if heads % kv_heads:
        raise StartupError(f"config.json: {heads} attention heads cannot share {kv_heads} num_key_value_heads.")
    rope = _rope(text, shape)
    tied = {header.tie_word_embeddings, shape.tie_word_embeddings} - {None}
    classifies = any(name.endswith("ForSequenceClassification") for name in header.architectures)
    headless = classifies or any(name.endswith("Model") for name in header.architectures)
    padding = parse(_Padding, text).pad_token_id if architecture.after_padding else None
    if (context := _context(shape, rope) - (0 if padding is None else padding + 1)) < 1:
        raise StartupError("config.json: max_position_embeddings leaves no position after pad_token_id.")
    return ModelConfig(
        model_type=header.model_type,
        causal=architecture.causal,
        generates=architecture.causal and not headless,
        classifies=classifies,
        vision=architecture.vision,
        dtype=header.dtype,
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        layers=shape.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=shape.head_dim or shape.hidden_size // heads,
        norm_eps=shape.norm_eps,
        activation=_ACTIVATIONS[shape.hidden_act],
        positions=shape.max_position_embeddings,
        padding_position=padding,
        context=context,
        rope=rope,
        tied=tied.pop() if len(tied) == 1 else None,
        raw=raw,
        text=text,
    )


def _architecture(header: _Header) -> Architecture:
    if header.model_type not in ARCHITECTURES:
        raise StartupError(
            f"The architecture {header.model_type!r} is not supported. These are: {', '.join(ARCHITECTURES)}."
        )
    for name in header.architectures:
        if name.endswith(("TokenClassification", "MultipleChoice", "QuestionAnswering", "RewardModel")):
            raise StartupError(
                f"The architecture {name!r} is not supported: Cleave generates, embeds, and classifies whole texts."
            )
    if header.quantization_config or header.quantization:
        method = header.quantization_config.get("quant_method", "quantization_config in config.json")
        raise StartupError(f"This checkpoint is quantized ({method}). Use the model's bfloat16 or float16 release.")
    return ARCHITECTURES[header.model_type]


def _rope(text: dict[str, Any], shape: _Shape) -> Rope:
    fields: dict[str, Any] = {name: text[name] for name in ("rope_theta", "partial_rotary_factor") if name in text}
    fields |= without_nulls(shape.rope_parameters)
    # Model cards tell users to add `rope_scaling`, so it wins over the `rope_parameters` that the file came with.
    if "type" in shape.rope_scaling:
        fields.pop("rope_type", None)
    fields |= without_nulls(shape.rope_scaling)
    return parse(Rope, fields, "config.json's rope_scaling" if shape.rope_scaling else "config.json's rope_parameters")


def _context(shape: _Shape, rope: Rope) -> int:
    context = shape.max_position_embeddings
    if rope.factor and rope.rope_type in ("linear", "yarn"):
        context = max(context, int((rope.original_max_position_embeddings or context) * rope.factor))
    # Within the window, sliding attention is full attention.
    if shape.use_sliding_window and shape.sliding_window:
        context = min(context, shape.sliding_window)
    return context
