"""What all bodies share: scalar types that fit a protobuf, and validation errors that name the field."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from cleave.errors import InvalidRequest
from cleave.protocol import limits


def _whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Bool = Annotated[bool, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
TokenId = Annotated[int, Field(strict=True, ge=-(2**31), le=2**31 - 1)]
Int32 = Annotated[TokenId, BeforeValidator(_whole)]
Int64 = Annotated[int, Field(strict=True, ge=-(2**63), le=2**63 - 1), BeforeValidator(_whole)]
TokenList = Annotated[list[TokenId], Field(fail_fast=True)]
JsonObject = dict[str, Any]
# Fields that would change the answer and so cannot be ignored, each with what to do instead.
Advice = Mapping[str, str]


def at_most(items: int) -> Any:
    """Bounds a list, and stops at its first bad item rather than describing them all."""
    return Field(max_length=items, fail_fast=True)


class Body(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and null stands for an absent field."""

    # Any bound on strings makes pydantic read them as UTF-8, which refuses lone surrogates.
    model_config = ConfigDict(frozen=True, protected_namespaces=(), str_max_length=sys.maxsize)

    unsupported: ClassVar[Advice] = {}

    @classmethod
    def parse(cls, data: object) -> Self:
        """Raises InvalidRequest, naming the field at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False, include_input=False), data) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: object) -> object:
        for name, advice in cls.unsupported.items():
            if isinstance(data, dict) and data.get(name):
                raise InvalidRequest(f"`{name}` is not supported: {advice}.", param=name)
        return data

    def spellings(self) -> Mapping[str, str]:
        """This body's names for fields of the typed request, where they differ, for use in errors."""
        return {}


def json_text(value: object, param: str) -> str:
    """A JSON field of the typed request. A string is taken to be JSON already."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"`{param}` cannot be written as JSON: {error}.", param=param) from None


def field_path(steps: list[str | int]) -> str:
    """OpenAI's spelling of a place in a body, such as `messages[0].content`."""
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps)
    return path.removeprefix(".").encode(errors="replace").decode()


def _explain(errors: list[ErrorDetails], data: object) -> InvalidRequest:
    """A union fails once per alternative. The one that got furthest into the first bad field is the one meant."""
    located = [(_locate(error, data), error) for error in errors]
    first_field = located[0][0][:1]
    located = [(steps, error) for steps, error in located if steps[:1] == first_field]
    steps, error = max(located, key=lambda found: (found[1]["type"] == "too_long", _progress(found[0])))
    param = field_path(steps)
    if not param:
        return InvalidRequest("The request body must be a JSON object.")
    if error["type"] == "missing":
        return InvalidRequest(f"`{param}` is required.", param=param)
    if error["type"] == "too_long":
        return limits.exceeded(param, error["ctx"]["max_length"], "items")
    reasons = dict.fromkeys(_reason(other) for place, other in located if place == steps)
    return InvalidRequest(f"Invalid `{param}`: {', or '.join(reasons)}.", param=param)


def _progress(steps: list[str | int]) -> list[int]:
    return [step if isinstance(step, int) else 0 for step in steps]


def _reason(error: ErrorDetails) -> str:
    match error["type"]:
        case "model_type" | "model_attributes_type" | "dict_type":
            return "it should be an object"
        case "string_unicode":
            return "it should hold no lone surrogate"
        case "union_tag_invalid":
            return f"its `type` should be one of {error['ctx']['expected_tags']}"
        case "union_tag_not_found":
            return "it should have a `type`"
    return error["msg"].replace("Input should", "it should")


def _locate(error: ErrorDetails, data: Any) -> list[str | int]:
    """The steps of an error's location that exist in the data; the others label the alternatives of unions."""
    missing = error["loc"][-1:] if error["type"] == "missing" else ()
    steps: list[str | int] = []
    for step in error["loc"][: len(error["loc"]) - len(missing)]:
        if step in data if isinstance(data, dict) else isinstance(data, list | tuple) and isinstance(step, int):
            data = data[step]
            steps.append(step)
    return [*steps, *missing]
