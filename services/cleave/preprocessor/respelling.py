"""A grammar takes JSON in one spelling and one order of keys. A continued message may begin in any."""

import json
import re

from cleave.formats.values import escaped

_STRING = r'"(?:[^"\\]|\\.)*+"?'
_STRING_OR_SPACE = re.compile(rf"({_STRING})|[ \t\r\n]+", re.DOTALL)
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u(?!d[89a-f])....|\\.", re.IGNORECASE)


def respelled(begun: str) -> str:
    """With single spaces, and no needless escapes."""
    return _STRING_OR_SPACE.sub(lambda found: _ESCAPE.sub(_plain, found[1]) if found[1] else " ", begun)


def in_order_of(begun: str, schema: str) -> str:
    """The same schema, with the properties that `begun` has first. Its last key may be unfinished."""
    begun = respelled(begun)
    keys = [text for text, colon in re.findall(f"({_STRING})( ?:)?", begun) if colon]
    places = {key: at for at, key in enumerate(dict.fromkeys(keys))}
    last = re.search(r'[{,] ?("[^"]*"?) ?\Z', begun)

    def place(name: str) -> tuple[int, bool]:
        key = f'"{escaped(name)}"'
        return places.get(key, len(places)), not (last and key.startswith(last[1]))

    def ordered(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return dict(sorted(pairs, key=lambda pair: place(pair[0])))

    return json.dumps(json.loads(schema, object_pairs_hook=ordered))


def _plain(escape: re.Match[str]) -> str:
    try:
        return escaped(json.loads(f'"{escape[0]}"'))
    except ValueError:
        return escape[0]
