"""A rewritten schema admits what its author means, and nothing that the `jsonschema` package finds invalid."""

import enum
import random
import uuid
from datetime import date, datetime
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter

from cleave.errors import InvalidRequest
from cleave.preprocessor.schemas import enforceable
from tests.preprocessor.walking import samples, start, takes, validator

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def matching(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"
    swims: bool


class Bird(BaseModel):
    kind: Literal["bird"] = "bird"
    flies: bool = True


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    left: "Tree | None" = Field(None, description="A sibling of a recursive reference")


ID = "12345678-1234-4234-8234-123456789abc"
PYDANTIC = [
    (Annotated[Fish | Bird, Field(discriminator="kind")], [{"kind": "fish", "swims": True}, {"kind": "bird"}]),
    (dict[Colour, int], [{}, {"blue": 1}, {"red": 1, "blue": 2}]),
    (dict[uuid.UUID, bool], [{ID: True}]),
    (dict[Annotated[str, Field(max_length=2)], int], [{"ab": 1}]),
    (dict[Annotated[str, Field(pattern="^a", max_length=3)], int], [{"a": 1, "abc": 2}]),
    (Annotated[dict[Annotated[str, Field(min_length=1)], int], Field(min_length=1, max_length=2)], [{"a": 1}]),
    (dict[date, int], [{"2024-02-29": 1, "2023-12-31": 2}]),
    (dict[datetime, int], [{"2024-01-02T03:04:05Z": 1}]),
    (dict[HttpUrl, int], [{"https://a.example/b?c=d": 1}]),
    (dict[IPv4Address, int], [{"10.0.0.255": 1}]),
    (set[Literal[tuple("abcdefgh")]], [["a", "c", "h"]]),
    (set[Colour], [[], ["blue", "red"]]),
    (Decimal, [1.5, "-1.50"]),
    (Tree, [{"left": {"left": None}}]),
    (tuple[Path, bytes, datetime], [["a/b", "x", "2024-01-02T03:04:05Z"]]),
]
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
TAG = {"kind": {"enum": ["a", "b", "c"]}}
ENFORCED = [
    *((TypeAdapter(kind).json_schema(), good) for kind, good in PYDANTIC),
    # zod
    (matching(ZOD_EMAIL, format="email"), ["a.b@c.de"]),
    (matching(r"^\d\d:\d\d$", format="time"), ["12:30"]),
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}, [{"any": 1}]),
    ({"type": "object", "propertyNames": matching("^x")}, [{"xy": 1}]),
    ({"type": "object", "propertyNames": matching(r"^[a-z]\w*$", minLength=2, maxLength=3)}, [{"a_1": 1}]),
    ({"type": "object", "propertyNames": {"anyOf": [{"const": "a.b"}, matching("^x")]}}, [{"a.b": 1, "xy": 2}]),
    (matching(ZOD_DURATION), ["P1W", "P1Y2D", "P1DT2H", "PT1.5S"]),
    ({"anyOf": [{"not": {}}, TEXT]}, ["a"]),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [-1.5]),
    (record(a=record("n", n=WHOLE), b={"$ref": "#/properties/a"}), [{"b": {"n": 1}}]),
    (DRAFT_7 | {"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}, [["a", 1]]),
    # Go and OpenAPI
    ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(10**18), 10**18]),
    ({"$id": "https://x.example/a", "$ref": "#/$defs/A~1B", "$defs": {"A/B": FLAG, "unused": {"$ref": "?"}}}, [True]),
    ({"$id": "Node", **record(next={"$ref": "Node"}, n={"$ref": "#n"}), "$defs": {"n": {"$anchor": "n", **WHOLE}}}, []),
    (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, [2, 3]),
    ({"type": "string", "maxLength": 2**53, "nullable": True, "format": "password"}, ["a"]),
    # What constrains nothing
    ({"type": "array", "uniqueItems": False, "contains": TEXT, "minContains": 0, "then": False}, [[1, 1]]),
    ({"type": "string", "uniqueItems": True, "dependentRequired": {}, "if": WHOLE, "not": False}, ["a"]),
    # Unions, conditions and counts
    (record(a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": ""}, {"b": ""}]),
    ({"oneOf": [record("a", a=TEXT), record("b", b=WHOLE), FLAG]}, [{"a": ""}, {"b": 1}, True]),
    ({"oneOf": [{"type": "array", "items": TEXT}, {"type": "array", "items": WHOLE}]}, [["a"], [1]]),
    ({"oneOf": [matching("^a"), matching("^b"), {"const": "c"}, {"type": "integer", "minimum": 1}]}, ["b", "c", 1]),
    ({"oneOf": [{"const": number, "title": "?"} for number in range(2000)]}, [1999]),
    ({"enum": ["a", "b", 1, None], "not": {"enum": ["a", None]}}, ["b", 1]),
    (
        record("kind", **TAG, n=WHOLE) | {"if": record(kind={"const": "a"}), "then": {"required": ["n"]}},
        [{"kind": "a", "n": 1}, {"kind": "b"}],
    ),
    (record(a=TEXT, b=TEXT) | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": ""}, {"a": "", "b": ""}]),
    (record(a=TEXT, b=TEXT) | {"minProperties": 1, "maxProperties": 1}, [{"a": ""}, {"b": ""}]),
    ({"allOf": [record(a=TEXT), record(b=TEXT)], "unevaluatedProperties": False}, [{"a": "", "b": ""}]),
    (record("n", n=FLAG) | {"patternProperties": {"^n$": FLAG}, "additionalProperties": False}, [{"n": True}]),
    (record(n=FLAG) | {"patternProperties": {"^x-": WHOLE}, "additionalProperties": False}, [{"x-a": 1}]),
    (record(loop={"$ref": "#/$defs/a"}) | {"$defs": {"a": record("a", a={"$ref": "#/$defs/a"})}}, [{}]),
    (matching(r"^(?=.*\d)(?!ab|b$)(?!.*c$)[a-c\d{]{1,3}$"), ["a1", "b1", "1{"]),
]


@pytest.mark.parametrize(("schema", "good"), ENFORCED)
@pytest.mark.parametrize("strict", [True, False])
def test_schema_is_enforced(schema, good, strict):
    rewritten = enforceable(schema, strict=strict)
    assert [value for value in good if not takes(rewritten, value)] == []
    if strict:
        values = list(samples(rewritten))
        assert values
        for value in values:
            validator(schema).validate(value)


@pytest.mark.parametrize("text", [".a@b.cd", "a..b@c.de"])
def test_look_aheads_of_zods_email_hold(text):
    assert not takes(enforceable(matching(ZOD_EMAIL), strict=True), text)


def test_a_branch_of_one_of_has_only_its_own_properties_unless_it_says_otherwise():
    fish = {"kind": "fish", "swims": True, "flies": True}
    assert not takes(enforceable({"oneOf": [Fish.model_json_schema(), FLAG]}, strict=True), fish)
    open_fish = Fish.model_json_schema() | {"additionalProperties": True}
    assert takes(enforceable({"oneOf": [open_fish, FLAG]}, strict=True), fish)


# Each with words that its refusal must have, and a value that is taken when it is not strict.
UNENFORCEABLE = [
    ({"$ref": "#/$defs/Mode"}, "`$ref` at #/properties/v names '#/$defs/Mode'", [1]),
    ({"$ref": "https://x.example/a.json"}, "`$ref` at #/properties/v", "a"),
    (matching(r"^(.)\1$", maxLength=2), "`pattern` at #/properties/v", "ab"),
    (matching("(a"), "`pattern`", "b"),
    ({"type": "array", "items": WHOLE, "uniqueItems": True}, "`uniqueItems` at #/properties/v", [1, 1]),
    ({"type": "array", "contains": WHOLE}, "`contains`", []),
    ({"oneOf": [WHOLE, {"type": "number"}]}, "Use `anyOf`", 1),
    ({"oneOf": [True, True]}, "`oneOf` at #/properties/v", 1),
    ({"oneOf": [record(), record()]}, "`oneOf` at #/properties/v", {}),
    ({"type": "string", "not": {"pattern": "a"}}, "`not`", "a"),
    ({"type": "object", "patternProperties": {"^a": WHOLE, "b$": TEXT}}, "`patternProperties`", {"ab": 1}),
    ({"type": "object", "minProperties": 2}, "`minProperties`", {"a": 1, "b": 2}),
    ({"const": 2**53 + 1}, "has a number beyond", 2**53 + 1),
    ({"type": "text"}, '`type` at #/properties/v cannot be "text"', 1),
    ({"type": "string", "required": True}, "`required`", "a"),
    ("string", "#/properties/v should be a schema", 1),
    ({"type": "integer", "minimum": 3, "maximum": 1}, "no value satisfies #/properties/v", 2),
    ({"type": "string", "enum": []}, "no value satisfies", "a"),
    (record("a") | {"additionalProperties": False}, "no value satisfies", {"a": 1}),
    ({"$ref": "#/properties/v"}, "back to itself", 1),
    ({"anyOf": [{"$ref": "#/properties/v"}, TEXT]}, "has itself as a branch", "a"),
]


@pytest.mark.parametrize(("schema", "said", "value"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_by_name_or_passed_over(schema, said, value):
    whole = record("v", "n", v=schema, n=WHOLE)
    with pytest.raises(InvalidRequest) as raised:
        enforceable(whole, strict=True, param="tools")
    assert said in raised.value.message
    assert raised.value.param == "tools"
    loose = enforceable(whole, strict=False)
    assert takes(loose, {"v": value, "n": 1})
    assert not takes(loose, {"v": value, "n": "1"})


def test_nulls_and_other_languages_type_names_are_read():
    schema = {"type": "OBJECT", "properties": {"a": {"type": "int", "enum": None}}, "required": None}
    assert enforceable(schema, strict=True) == record(a=WHOLE)


def test_unions_that_multiply_without_end_are_cut_short():
    schema = {"type": "object", "allOf": [{"anyOf": [record(f"a{n}"), record(f"b{n}")]} for n in range(40)]}
    with pytest.raises(InvalidRequest, match="too many cases"):
        enforceable(schema, strict=True)
    assert enforceable(schema, strict=False) == {"type": "object"}


def test_nested_unions_share_their_parents_properties():
    schema = FLAG
    for _ in range(20):
        schema = record(inner=schema) | {"anyOf": [record("a"), record("b")]}
    assert len(str(enforceable(schema, strict=True))) < 20_000


def random_schema(chance, depth):
    def sub():
        return random_schema(chance, depth - 1)

    def some(options, most=2):
        return chance.sample(options, chance.randint(1, most))

    names, values = ["a", "b", "ab"], ["a", "b", "", 0, 1, 1.5, True, None, [], [1], {}, {"a": 1}]
    makers = {
        "type": lambda: some(["object", "object", "array", "string", "integer", "number", "boolean", "null"]),
        "enum": lambda: some(values, 4),
        "const": lambda: chance.choice(values),
        "required": lambda: some(names),
        "pattern": lambda: chance.choice(["^a", "b$", "^(?!a)", "^[ab]?$"]),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 2,
        "dependentRequired": lambda: {"a": ["b"]},
        **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxLength"], lambda: chance.randint(0, 2)),
        **dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties"], lambda: chance.randint(0, 2)),
    }
    nesting = {
        "properties": lambda: {name: sub() for name in some(names)},
        "patternProperties": lambda: {chance.choice(["^a", "^b$"]): sub()},
        "dependentSchemas": lambda: {"b": sub()},
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [sub(), sub()]),
        **dict.fromkeys(["not", "if", "then", "else", "items", "propertyNames"], sub),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "unevaluatedItems"], sub),
    }
    if chance.random() < 0.1:
        return chance.choice([False, True, {"properties": {"b": {"$ref": "#"}}}])
    chosen = some([*makers, "type", "type", "enum", "required"])
    chosen += some([*nesting, "properties", "properties", "oneOf"], 3) if depth else []
    return {keyword: (makers | nesting)[keyword]() for keyword in chosen}


def check_random_schema(seed):
    """Whether it could be enforced."""
    schema = {"allOf": [random_schema(random.Random(seed), 1 + seed % 2)]}
    start(enforceable(schema, strict=False))
    try:
        rewritten = enforceable(schema, strict=True)
    except InvalidRequest:
        return False
    for value in samples(rewritten, 10):
        assert validator(schema).is_valid(value), (value, schema, rewritten)
    return True


def test_random_schemas_are_enforced_or_refused_and_never_fail_a_loose_tool():
    assert sum(map(check_random_schema, range(200))) > 80
