"""The JSON objects that some settings hold, with vLLM's and FastDeploy's keys."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt


class JsonSetting(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


Kind = TypeVar("Kind", bound=JsonSetting)


def read_setting(kind: type[Kind], text: str | None) -> Kind:
    return kind.model_validate_json(text or "{}")


class GenerationOverrides(JsonSetting):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    max_new_tokens: PositiveInt | None = None


class _Edges(JsonSetting):
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class ProcessorKwargs(JsonSetting):
    """A bound that names no kind is for images and for a video's frames."""

    size: _Edges = _Edges()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    image_min_pixels: PositiveInt | None = None
    image_max_pixels: PositiveInt | None = None
    video_min_pixels: PositiveInt | None = None
    video_max_pixels: PositiveInt | None = None
    min_frames: PositiveInt | None = Field(None, validation_alias=AliasChoices("min_frames", "video_min_frames"))
    max_frames: PositiveInt | None = Field(None, validation_alias=AliasChoices("max_frames", "video_max_frames"))
    fps: float | None = Field(None, gt=0, le=1000, validation_alias=AliasChoices("fps", "video_fps"))
    do_image_splitting: bool | None = None
    use_fast: bool | None = None  # chooses between two of transformers' classes that resize alike


def _count(limit: Any) -> Any:
    """Beside a count, vLLM takes the sizes that it profiles memory with."""
    return limit.get("count") if isinstance(limit, dict) else limit


_Limit = Annotated[NonNegativeInt | None, BeforeValidator(_count)]


class MediaLimits(JsonSetting):
    image: _Limit = None
    video: _Limit = None
    audio: _Limit = None  # no request may hold any
