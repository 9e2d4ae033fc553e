"""Structured output, in OpenAI's spelling and in both of vLLM's."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from cleave.errors import InvalidRequest
from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, JsonObject, at_most, json_text
from cleave.v1.inference_pb2 import OutputFormat

Options = Annotated[list[str], at_most(limits.FORMAT_OPTIONS)]

_WRAPPER_KEYS = {"name", "description", "strict"}
_SCHEMA_KEYS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_MISPLACED = (
    ("response_format", ("value", "properties", "parameters"), "schema"),
    ("structured_outputs", ("schema", "json_schema"), "json"),
)


class ResponseFormat(Body):
    """Servers and clients differ on where the schema goes. It is enforced wherever it is, whatever the type."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: Bool | None = None
    own_schema: JsonObject | Bool | str | None = Field(None, alias="schema")
    # `name`, `schema` and `strict`; or else the schema itself.
    json_schema: JsonObject | None = None

    def to_format(self, param: str) -> OutputFormat | None:
        inner = self.json_schema or {}
        bare = any(value is not None for name, value in inner.items() if name not in _WRAPPER_KEYS)
        given = [each for each in (self.own_schema, inner.get("schema")) if each is not None]
        if bare and not given:
            if _SCHEMA_KEYS.isdisjoint(inner):
                raise InvalidRequest(f"`{param}.json_schema.schema` is required.", param=f"{param}.json_schema.schema")
            given = [inner]
        if len(given) > 1 and given[0] != given[1]:
            raise InvalidRequest(f"`{param}` has two schemas, in `schema` and in `json_schema`.", param=param)
        if given:
            return OutputFormat(json_schema=json_text(given[0], param))
        if self.type == "json_schema" and self.json_schema is None and self.name is None:
            raise InvalidRequest(f"`{param}.json_schema` is required.", param=f"{param}.json_schema")
        return None if self.type == "text" else OutputFormat(json_object=True)


class StructuredOutputs(Body):
    unsupported: ClassVar[Advice] = {"structural_tag": "use `tools` with `tool_choice`"}

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: Bool | None = None
    regex: str | None = None
    choice: Options | None = None
    grammar: str | None = None


class FormatFields(Body):
    response_format: ResponseFormat | None = None
    json_schema: JsonObject | str | None = None  # as llama.cpp and SGLang have it
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_json_object: Bool | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None
    guided_grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_schemas(cls, data: object) -> object:
        for holder, names, place in _MISPLACED:
            given = data.get(holder) if isinstance(data, dict) else None
            if isinstance(given, dict) and (name := next(filter(given.get, names), None)):
                param = f"{holder}.{name}"
                raise InvalidRequest(f"`{param}` is not read: give the schema as `{holder}.{place}`.", param=param)
        return data

    def to_format(self) -> OutputFormat | None:
        """The one constraint that was given, if any."""
        given = self.constraints()
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"`{first}` and `{second}` cannot be used together.", param=second)
        return next(iter(given.values()), None)

    def constraints(self) -> dict[str, OutputFormat]:
        """Every constraint that was given, by the name of its field."""
        output = self.response_format.to_format("response_format") if self.response_format else None
        given = {} if output is None else {"response_format": output}
        given.update(_spelled("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar))
        if self.guided_json_object:
            given["guided_json_object"] = OutputFormat(json_object=True)
        if self.json_schema is not None:
            given["json_schema"] = OutputFormat(json_schema=json_text(self.json_schema, "json_schema"))
        if inner := self.structured_outputs:
            given.update(_spelled("structured_outputs.", inner.json_schema, inner.regex, inner.choice, inner.grammar))
            if inner.json_object:
                given["structured_outputs.json_object"] = OutputFormat(json_object=True)
        return given


def _spelled(
    prefix: str, schema: JsonObject | str | None, regex: str | None, options: list[str] | None, grammar: str | None
) -> Iterator[tuple[str, OutputFormat]]:
    if schema is not None:
        yield f"{prefix}json", OutputFormat(json_schema=json_text(schema, f"{prefix}json"))
    if regex is not None:
        yield f"{prefix}regex", OutputFormat(regex=regex)
    if options is not None:
        yield f"{prefix}choice", OutputFormat(choice=OutputFormat.Choices(options=options))
    if grammar is not None:
        yield f"{prefix}grammar", OutputFormat(grammar=grammar)
