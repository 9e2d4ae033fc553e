"""Turns a pattern of JavaScript's or Python's into patterns of Rust's, which have no look-around."""

import re

_ESCAPE = r"\\(?:[pPu]\{[^{}]{0,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_ESCAPE}|[\[&~]", re.DOTALL)
# A token that matches exactly one character.
_CHARACTER = re.compile(r"\[.+\]|\\[^AbBzZk1-9].*|[^\\^$.|?*+(){\[]", re.DOTALL)
_SPELLINGS = {"[^]": r"[\s\S]", r"\Z": "$", r"\z": "$", r"\A": "^", r"\0": r"\x00", "{": r"\{", r"\<": "<", r"\>": ">"}
_MOST_CHARACTERS = 32  # in a negative look-ahead
_SECONDS = r"\d+(?:[.,]\d+)?S"
_HOURS = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
# Libraries' own patterns that look ahead from their middle: zod's duration.
_EQUIVALENTS = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS})$"
    )
}


def portable(pattern: str) -> list[str]:
    """A text that matches all of these matches the pattern. What has no such form is left for the compiler to refuse.

    A look-ahead at the very start is a second condition on the whole text, which is how zod and pydantic use them.
    """
    tokens = [_respell(token) for token in _TOKEN.findall(_EQUIVALENTS.get(pattern, pattern))]
    conditions, at = [], 1
    if tokens[:1] == ["^"] and len(_alternatives(tokens)) == 1:
        while tokens[at : at + 1] in (["(?="], ["(?!"]) and (end := _group_end(tokens, at)):
            inner = tokens[at + 1 : end]
            found = [f"^(?:{''.join(inner)})"] if tokens[at] == "(?=" else list(map(_unlike, _alternatives(inner)))
            if not all(found):
                break
            conditions += found
            at = end + 1
    return ["".join(tokens[:1] + tokens[at:]), *conditions]


def with_length(pattern: str, least: int, most: int | None) -> str | None:
    """For its matches of such a length, if it is single characters of which only the last repeats."""
    tokens = _TOKEN.findall(pattern or "^")
    match tokens if tokens[-1] == "$" else [*tokens, r"[\s\S]", "*", "$"]:
        case ["^", *first, last, "*" | "+" as repeat, "$"] if all(map(_CHARACTER.fullmatch, [*first, last])):
            fewest = max(least - len(first), int(repeat == "+"))
            if most is None or fewest <= most - len(first):
                return f"^{''.join(first)}{last}{{{fewest},{'' if most is None else most - len(first)}}}$"
    return None


def _respell(token: str) -> str:
    if token in _SPELLINGS or not token.startswith("["):
        return _SPELLINGS.get(token, token)
    if "[:" in token[1:]:  # Go's [[:alpha:]] is Rust's too
        return token
    inside = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
    return "[" + _IN_CLASS.sub(lambda match: inside.get(match[0], match[0]), token[1:])


def _group_end(tokens: list[str], start: int) -> int | None:
    depth = 0
    for at in range(start, len(tokens)):
        depth += tokens[at].startswith("(") - (tokens[at] == ")")
        if not depth:
            return at
    return None


def _alternatives(tokens: list[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            found.append([])
        else:
            found[-1].append(token)
    return found


def _unlike(tokens: list[str]) -> str:
    """A pattern for the texts that do not begin with a match. Empty if none is known."""
    tokens = tokens[tokens[:1] == ["^"] :]
    match tokens:
        case [".", "*", one] if _CHARACTER.fullmatch(one):
            return f"^{_but(one)}*$"
        case [".", "*", one, same] if one == same and _CHARACTER.fullmatch(one):
            return f"^(?:{one}?{_but(one)})*{one}?$"
        case [".", "*", one, "$"] if _CHARACTER.fullmatch(one):
            return rf"^(?:[\s\S]*{_but(one)})?$"
        case [one, "*", "$"] if _CHARACTER.fullmatch(one):
            return _but(one)
    whole = tokens[-1:] == ["$"]
    characters = tokens[: len(tokens) - whole]
    if not 0 < len(tokens) <= _MOST_CHARACTERS or not all(map(_CHARACTER.fullmatch, characters)):
        return ""
    rest = r"[\s\S]+" if whole else ""
    for one in reversed(characters):
        rest = rf"(?:{_but(one)}[\s\S]*{f'|{one}{rest}' if rest else ''})?"
    return f"^{rest}$"


def _but(character: str) -> str:
    return f"[^{character if len(character) > 1 else re.escape(character)}]"
