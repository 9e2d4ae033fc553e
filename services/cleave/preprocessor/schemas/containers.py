"""Schemas for objects and arrays."""

from collections.abc import Callable, Iterator
from itertools import chain, combinations, islice, permutations

from cleave.preprocessor.schemas.cases import Cases
from cleave.preprocessor.schemas.document import NEVER, Node, Schema, SchemaDocument
from cleave.preprocessor.schemas.names import PropertyNames
from cleave.preprocessor.schemas.scalars import ENDLESS, Scalars, span, span_keywords
from cleave.preprocessor.schemas.shape import Nodes, ValueShape, identity

_MOST_LISTED = 400  # ways to choose properties, or to order unique items
_UNEVALUATED = "unevaluatedProperties"
_IN_PLACE = ("anyOf", "oneOf", "then", "else")


class Containers:
    """`write` gives the schema of a member or an item, or None if it can have no value."""

    def __init__(
        self, document: SchemaDocument, scalars: Scalars, cases: Cases, write: Callable[[Nodes], Schema | None]
    ) -> None:
        self._document = document
        self._scalars = scalars
        self._cases = cases
        self._names = PropertyNames(scalars, cases)
        self._write = write

    def objects(self, shape: ValueShape) -> list[Schema]:
        keys = tuple(shape.each("propertyNames"))
        listed, key_pattern = self._free_names(shape, keys)
        unevaluated = [(atom, self._evaluators(shape, atom)) for atom in shape.atoms if _UNEVALUATED in atom.keywords]
        members: dict[str, Nodes] = {}
        for name in shape.named | dict.fromkeys(listed or ()):
            nodes = shape.member(name) if self._cases.admit(keys, name) else (NEVER,)
            for atom, evaluators in unevaluated:
                if not any(shape.claims(each, name) or "additionalProperties" in each.keywords for each in evaluators):
                    nodes += (atom.keywords[_UNEVALUATED],)
            if name in shape.required and NEVER in nodes and not self._document.strict:
                nodes = tuple(node for atom in shape.atoms for node in shape.claims(atom, name))
            members[name] = nodes
        rest = tuple(shape.each("additionalProperties"))
        for atom, evaluators in unevaluated:
            if not any("additionalProperties" in each.keywords for each in evaluators):
                rest += (atom.keywords[_UNEVALUATED],)
        properties = {name: self._member(nodes) for name, nodes in members.items()}
        if any(properties[name] is False for name in shape.required):
            return []
        schema: Schema = {"type": "object"}
        if properties:
            schema |= {"properties": properties, "required": list(shape.required)}
        closed = listed is not None or (self._document.strict and _is_plain_branch(shape))
        schema |= {"additionalProperties": False} if closed else self._others(shape, rest, key_pattern)
        return self._counted(shape, schema, members)

    def array(self, shape: ValueShape) -> Schema | None:
        least, most = span(shape.atoms, "Items")
        for atom in shape.atoms:
            given = atom.keywords
            if "contains" in given and (given.get("minContains", 1) or "maxContains" in given):
                if "maxContains" in given:
                    self._document.fault(atom, "maxContains", "needs counting, which a grammar cannot do. Leave it out")
                elif not given["contains"].keywords:
                    least = max(least, given.get("minContains", 1))
                else:
                    self._document.fault(atom, "contains", "has no grammar. Give that item a place, by `prefixItems`")
        first = max(map(len, shape.each("prefixItems")), default=0)
        items: list[Schema] = []
        for index in range(min(first + 1, most)):
            if (item := self._write(shape.item(index))) is None:
                most = index
                break
            items.append(item)
        if least > most:
            return None
        if any(shape.each("uniqueItems")) and most > 1:
            if not first and (arrays := self._orderings(shape.item(0), least, most)) is not None:
                return {"type": "array", "enum": arrays} if arrays else None
            advice = "holds only for items from a list of up to 8 values. Leave it out, and drop repeats from the reply"
            self._document.fault(shape.holder("uniqueItems"), "uniqueItems", advice)
        schema: Schema = {"type": "array", **span_keywords(least, most, "Items")}
        if items[:first]:
            schema["prefixItems"] = items[:first]
        return schema | ({"items": items[first]} if any(items[first:]) else {})

    def _member(self, nodes: Nodes) -> Schema | bool:
        return False if (schema := self._write(nodes)) is None else schema

    def _evaluators(self, shape: ValueShape, atom: Node) -> list[Node]:
        """The atoms whose properties an `unevaluatedProperties` sees: its own, and those applied from within it."""
        present, found = set(shape.atoms), list(self._document.flatten([atom]))
        for node in found:
            inner = [node.keywords.get(keyword, []) for keyword in _IN_PLACE]
            branches = chain.from_iterable(each if isinstance(each, list) else [each] for each in inner)
            found += [each for each in self._document.flatten(present.intersection(branches)) if each not in found]
        return found

    def _free_names(self, shape: ValueShape, keys: Nodes) -> tuple[list[str] | None, str]:
        """What `propertyNames` allows: a list of names, or else a pattern, which is empty for any name."""
        cases = [case for case in self._cases.of(keys) if "string" in case.kinds]
        if all(case.values is not None for case in cases):
            return [value for case in cases for value in case.finite or () if isinstance(value, str)], ""
        if (pattern := self._names.of(cases)) is not None:
            return None, pattern
        advice = "says more than one regular expression can. Give it only an `enum`, a `pattern` or lengths"
        self._document.fault(shape.holder("propertyNames"), "propertyNames", advice)
        return None, ""

    def _others(self, shape: ValueShape, rest: Nodes, key_pattern: str) -> Schema:
        """The keywords for the properties that have no name in the schema."""
        holders = [atom for atom in shape.atoms if atom.keywords.get("patternProperties")]
        if not (holders or key_pattern):
            return {} if (other := self._member(rest)) == {} else {"additionalProperties": other}
        # Where patterns name the properties, as in pydantic's dictionaries, there are no others.
        rules: dict[str, Nodes] = {} if holders else {key_pattern: rest}
        expected = len(rules)
        for atom in holders:
            closers = (other.keywords for other in shape.atoms if other is not atom)
            outer = [given[key] for given in closers for key in ("additionalProperties", _UNEVALUATED) if key in given]
            for pattern, node in atom.keywords["patternProperties"].items():
                expected += 1
                found = self._scalars.patterns(atom, pattern or "^", "patternProperties")
                if len(found) == 1 and (both := self._names.both(found[0], shape) if key_pattern else found[0]):
                    rules[both] = (node, *outer)
        disjoint = self._scalars.compiles({"patternProperties": dict.fromkeys(rules, True)})
        if len(rules) < expected or len(holders) > 1 or not disjoint:
            advice = "needs patterns that no name matches two of, with no look-around and no `propertyNames`"
            self._document.fault(holders[0] if holders else shape.holder("propertyNames"), "patternProperties", advice)
            return {}
        # llguidance would hold a named property to a pattern once more, and lose its way if no other name is left.
        clear = {
            pattern: nodes
            for pattern, nodes in rules.items()
            if not any(self._scalars.takes({"pattern": pattern}, name) for name in shape.named)
        }
        if len(clear) < len(rules) and not self._document.strict:
            return {}
        other = False if key_pattern or len(clear) < len(rules) else self._member(rest)
        patterns = {pattern: self._member(nodes) for pattern, nodes in clear.items()}
        return ({"patternProperties": patterns} if patterns else {}) | {"additionalProperties": other}

    def _counted(self, shape: ValueShape, schema: Schema, members: dict[str, Nodes]) -> list[Schema]:
        """Applies `minProperties` and `maxProperties`, which llguidance takes only where no named one is optional."""
        least, most = span(shape.atoms, "Properties")
        required = list(shape.required)
        optional = [name for name in members if name not in shape.required and schema["properties"][name] is not False]
        closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
        fewest, fullest = len(required), len(required) + len(optional) if closed else ENDLESS
        if max(least, fewest) > min(most, fullest):
            return []
        if least <= fewest and most >= fullest:
            return [schema]
        keyword = "minProperties" if least > fewest else "maxProperties"
        if len(members) == fewest:
            if least > fewest + 1:  # a grammar cannot keep a name from coming twice
                self._document.fault(shape.holder(keyword), keyword, "may ask for only one property that has no name")
            return [schema | span_keywords(least, most, "Properties")]
        choices = list(islice(_choices(optional, max(least - fewest, 0), most - fewest), _MOST_LISTED + 1))
        if not 0 < len(choices) <= _MOST_LISTED or not optional:
            advice = "leaves too many ways to choose the properties. Use `required` instead"
            self._document.fault(shape.holder(keyword), keyword, advice)
            return [schema]
        if most < ENDLESS:
            schema = {"type": "object", "additionalProperties": False}
        return [
            schema
            | {"required": required + needed}
            | {
                "properties": {
                    name: False if name in barred else self._member(nodes) for name, nodes in members.items()
                }
            }
            for needed, barred in choices
        ]

    def _orderings(self, item: Nodes, least: int, most: int) -> list[list[object]] | None:
        cases = self._cases.of(item)
        if any(case.finite is None for case in cases):
            return None
        values = {identity(each): each for case in cases for each in case.finite or () if self._cases.fits(case, each)}
        sizes = range(least, min(most, len(values)) + 1)
        for choose in (permutations, combinations) if self._document.strict else (permutations,):
            arrays = chain.from_iterable(choose(values.values(), size) for size in sizes)
            listed = [list(array) for array in islice(arrays, _MOST_LISTED + 1)]
            self._document.spend(sum(map(len, listed)) // 4)
            if len(listed) <= _MOST_LISTED:
                return listed
        return None


def _is_plain_branch(shape: ValueShape) -> bool:
    """Of a `oneOf`, with properties by name alone. Any further one is an invention, or belongs to another branch."""
    described = any(atom.resource and atom.keywords.get("properties") for atom in shape.atoms)
    return described and any(shape.each("oneOf")) and shape.keywords("object") <= {"properties", "required"}


def _choices(names: list[str], least: int, most: int) -> Iterator[tuple[list[str], set[str]]]:
    """The names that must be there and those that must not, for each way to have from `least` to `most` of them."""
    for allowed in combinations(names, min(most, len(names))):
        for needed in combinations(allowed, least):
            yield list(needed), set(names) - set(allowed)
