"""What `propertyNames` allows. llguidance knows a property only by its name, or by one pattern."""

import re

from cleave.preprocessor.schemas.cases import Cases
from cleave.preprocessor.schemas.patterns import with_length
from cleave.preprocessor.schemas.scalars import ENDLESS, FORMAT_PATTERNS, Scalars, span
from cleave.preprocessor.schemas.shape import ValueShape

_LEAP_YEAR = r"[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"(?:[1-9]\d{{3}}-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_OFFSET = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_OFFSET}:[0-5]\d(?:\.\d{{1,6}})?(?:Z|[+-]{_OFFSET})"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-z0-9]{1,20}(?:[.-][a-z0-9]{1,20}){0,8}"
# The usual spellings of each format, not all. None is empty, or longer than this.
_LONGEST = 512
_FORMATS = FORMAT_PATTERNS | {
    "uuid": "^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "ipv4": rf"^{_BYTE}(?:\.{_BYTE}){{3}}$",
    "hostname": f"^{_HOST}$",
    "email": rf"^\w{{1,20}}(?:[.+-]\w{{1,20}}){{0,2}}@{_HOST}\.[a-z]{{2,12}}$",
    "uri": rf"^[a-z]{{2,12}}://{_HOST}(?::\d{{1,4}})?(?:[/?][\w./?=&~+-]{{0,200}})?$",
}


class PropertyNames:
    """Each method gives a pattern, which is empty for any name, or None if no one pattern will do."""

    def __init__(self, scalars: Scalars, cases: Cases) -> None:
        self._scalars = scalars
        self._cases = cases

    def of(self, shapes: list[ValueShape]) -> str | None:
        """For the names that have any of the shapes."""
        found = [pattern for shape in shapes for pattern in self._alternatives(shape)]
        if "" in found or None in found:
            return "" if "" in found else None
        return found[0] if len(found) == 1 else "|".join(f"(?:{pattern})" for pattern in found) or None

    def both(self, pattern: str, holder: ValueShape) -> str | None:
        """For the names that match the pattern, and that the holder's `propertyNames` allows."""
        match self._cases.of(tuple(holder.each("propertyNames"))):
            case [shape] if shape.values is None and shape.keywords("string") <= {"minLength", "maxLength"}:
                return self._within(pattern, shape)
        return None

    def _within(self, pattern: str, shape: ValueShape) -> str | None:
        """For the names that match the pattern and have the shape's length."""
        least, most = span(shape.atoms, "Length")
        others = [{"maxLength": least - 1}] * (least > 0) + [{"minLength": most + 1}] * (most < ENDLESS)
        if pattern in _FORMATS.values() and least <= 1 and most >= _LONGEST:
            return pattern
        if all(self._scalars.is_empty({"type": "string", "pattern": pattern} | other) for other in others):
            return pattern
        return with_length(pattern, least, most if most < ENDLESS else None)

    def _alternatives(self, shape: ValueShape) -> list[str | None]:
        if shape.values is not None:
            names = (name for name in shape.values.values() if isinstance(name, str) and self._cases.fits(shape, name))
            return [f"^{re.escape(name)}$" for name in names]
        if (schema := self._scalars.string(shape.atoms)) is None:
            return []
        rules = schema.get("allOf", [schema])
        patterns = [rule["pattern"] for rule in rules if "pattern" in rule]
        patterns = patterns or [_FORMATS.get(rule["format"]) for rule in rules if "format" in rule] or [""]
        return [self._within(patterns[0], shape) if len(patterns) == 1 and patterns[0] is not None else None]
