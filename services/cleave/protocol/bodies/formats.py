"""Structured output, in OpenAI's spelling and in both of vLLM's."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cleave.errors import InvalidRequest
from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, JsonObject, at_most, json_text
from cleave.v1.inference_pb2 import OutputFormat

Options = Annotated[list[str], at_most(limits.FORMAT_OPTIONS)]


class TextFormat(Body):
    type: Literal["text"]

    def to_format(self) -> OutputFormat | None:
        return None


class JsonObjectFormat(Body):
    type: Literal["json_object"]

    def to_format(self) -> OutputFormat:
        return OutputFormat(json_object=True)


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: JsonObject | None = Field(None, alias="schema")
    strict: Bool | None = None

    def to_format(self) -> OutputFormat:
        if self.json_schema is None:
            return OutputFormat(json_object=True)
        return OutputFormat(json_schema=json_text(self.json_schema, "response_format"))


class JsonSchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def to_format(self) -> OutputFormat:
        return self.json_schema.to_format()


class StructuredOutputs(Body):
    unsupported: ClassVar[Advice] = {"structural_tag": "use `tools` with `tool_choice`"}

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: Bool | None = None
    regex: str | None = None
    choice: Options | None = None
    grammar: str | None = None


class FormatFields(Body):
    response_format: Annotated[TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None
    guided_grammar: str | None = None

    def to_format(self) -> OutputFormat | None:
        """The one constraint that was given, if any."""
        given = self.constraints()
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"`{first}` and `{second}` cannot be used together.", param=second)
        return next(iter(given.values()), None)

    def constraints(self) -> dict[str, OutputFormat]:
        """Every constraint that was given, by the name of its field."""
        output = self.response_format.to_format() if self.response_format else None
        given = {} if output is None else {"response_format": output}
        given.update(_spelled("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar))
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
