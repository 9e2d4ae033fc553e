"""Ways to rearrange a conversation for a template that would refuse it, or drop some of it. None loses any text."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import Any

import xxhash

from cleave.formats.base import CallFormat, PastCall
from cleave.formats.json_calls import dumps
from cleave.preprocessor.conversation import REASONING_KEYS, Parts, Turn, joined, text_of, text_part

Adaptation = Callable[[list[Turn]], list[Turn]]

LEADS = "leads_calls"  # on a turn whose text is put before its calls after rendering
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take no others."""

    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else xxhash.xxh3_64_hexdigest(call_id.encode())[:9]

    turns = _each_call(turns, lambda call: call | {"id": short(call["id"])})
    return [
        turn | {"tool_call_id": short(turn.get("tool_call_id", ""))} if _is_result(turn) else turn for turn in turns
    ]


def named_results(turns: list[Turn]) -> list[Turn]:
    names = {call["id"]: call["function"]["name"] for turn in turns for call in _calls(turn)}
    return [
        {"name": names.get(turn.get("tool_call_id", ""), "")} | turn if _is_result(turn) else turn for turn in turns
    ]


def object_arguments(turns: list[Turn]) -> list[Turn]:
    return _each_arguments(turns, lambda value: value if isinstance(value, dict) else {"arguments": value})


def text_arguments(turns: list[Turn]) -> list[Turn]:
    return _each_arguments(turns, lambda value: value if isinstance(value, str) else dumps(value))


def one_first_system(turns: list[Turn]) -> list[Turn]:
    first = _first_systems(turns)
    return [_merged(first), *turns[len(first) :]] if first else turns


def later_systems_as_user(turns: list[Turn]) -> list[Turn]:
    """They keep their place, so that all before them stays in the prefix cache."""
    adapted = _first_systems(turns)
    for spoken, group in groupby(turns[len(adapted) :], lambda turn: turn["role"] == "user" or _is_system(turn)):
        run = list(group)
        adapted += [_merged(run) | {"role": "user"}] if spoken and any(map(_is_system, run)) else run
    return adapted


def system_in_user(turns: list[Turn], *, last: bool) -> list[Turn]:
    if not (first := _first_systems(turns)):
        return turns
    rest = turns[len(first) :]
    users = [at for at, turn in enumerate(rest) if turn["role"] == "user"]
    if not users or (users[0] and not last):
        return [_merged(first) | {"role": "user"}, *rest]
    at = users[-1 if last else 0]
    return [*rest[:at], _merged([*first, rest[at]]), *rest[at + 1 :]]


def merged_neighbours(turns: list[Turn]) -> list[Turn]:
    """Text that follows calls stays apart, since a template would put it before them."""
    runs: list[list[Turn]] = []
    for turn in turns:
        same = runs and turn["role"] in ("user", "assistant") and turn["role"] == runs[-1][-1]["role"]
        if same and (_calls(turn) or not _calls(runs[-1][-1])):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [_merged(run) for run in runs]


def user_first(turns: list[Turn]) -> list[Turn]:
    """An empty turn, for a template that looks for a question and finds none."""
    first = _first_systems(turns)
    return [*first, {"role": "user", "content": []}, *turns[len(first) :]]


def alternating(turns: list[Turn]) -> list[Turn]:
    """Puts an empty turn where one side's is missing. Calls and results belong to the answer that follows them."""
    adapted: list[Turn] = []
    asked = False
    for turn in turns:
        if turn["role"] == ("user" if asked else "assistant"):
            adapted.append({"role": "assistant" if asked else "user", "content": []})
        if turn["role"] in ("user", "assistant"):
            asked = turn["role"] == "user" or bool(_calls(turn))
        adapted.append(turn)
    return adapted


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each is followed by its own result."""
    adapted = []
    for turn, results in _with_results(turns):
        calls = _calls(turn)
        if len(calls) < 2:
            adapted += [turn, *results]
            continue
        places = {call["id"]: at for at, call in enumerate(calls)}
        places = places if len(places) == len(calls) else {}
        answers: list[list[Turn]] = [[] for _ in calls]
        for at, result in enumerate(results):
            answers[places.get(result.get("tool_call_id"), min(at, len(calls) - 1))].append(result)
        for at, call in enumerate(calls):
            adapted += [({"role": turn["role"], "content": []} if at else turn) | {"tool_calls": [call]}, *answers[at]]
    return adapted


def reasoning_in_text(turns: list[Turn]) -> list[Turn]:
    """Harmony's template has one place for both, before a call."""
    return [
        _without(turn, *REASONING_KEYS) | {"content": joined([text_part(turn["thinking"])], turn["content"])}
        if _speaks_and_calls(turn) and "thinking" in turn
        else turn
        for turn in turns
    ]


def text_before_calls(turns: list[Turn]) -> list[Turn]:
    """Blank text goes, since Gemma's template would end the turn for it."""
    return [
        turn | {LEADS: True} if _speaks_and_calls(turn) else turn | {"content": _media(turn)} if _calls(turn) else turn
        for turn in turns
    ]


def text_in_own_turn(turns: list[Turn]) -> list[Turn]:
    adapted = []
    for turn in turns:
        if _speaks_and_calls(turn):
            adapted += [{"role": turn["role"], "content": turn["content"]}, _without(turn, LEADS) | {"content": []}]
        else:
            adapted.append(turn)
    return adapted


def calls_as_text(turns: list[Turn], form: CallFormat) -> list[Turn]:
    def written(turn: Turn) -> Turn:
        text = form.write([PastCall(**call["function"]) for call in _calls(turn)])
        return _without(turn, "tool_calls", LEADS) | {"content": joined(turn["content"], [text_part(text)], gap="\n")}

    return [written(turn) if _calls(turn) else turn for turn in object_arguments(turns)]


def results_as_user(turns: list[Turn]) -> list[Turn]:
    return [_as_user(turn) if _is_result(turn) else turn for turn in turns]


def stray_results_as_user(turns: list[Turn]) -> list[Turn]:
    """Those that follow no call, as when a client has cut the history short."""
    adapted = []
    for turn, results in _with_results(turns):
        adapted += [turn, *results] if _calls(turn) else results_as_user([turn, *results])
    return adapted


def images_after_results(turns: list[Turn]) -> list[Turn]:
    adapted = []
    for are_results, group in groupby(turns, _is_result):
        run = list(group)
        if are_results and (images := [part for turn in run for part in _media(turn)]):
            run = [turn | {"content": [text_part(text_of(turn))]} for turn in run]
            run.append({"role": "user", "content": images})
        adapted += run
    return adapted


def _calls(turn: Turn) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = turn.get("tool_calls", [])
    return calls


def _media(turn: Turn) -> Parts:
    return [part for part in turn["content"] if "text" not in part]


def _is_result(turn: Turn) -> bool:
    return bool(turn["role"] == "tool")


def _is_system(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def _speaks_and_calls(turn: Turn) -> bool:
    return bool(_calls(turn) and text_of(turn).strip())


def _first_systems(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(_is_system, turns))


def _without(turn: Turn, *keys: str) -> Turn:
    return {key: value for key, value in turn.items() if key not in keys}


def _as_user(result: Turn) -> Turn:
    parts = joined([text_part("<tool_response>\n")], result["content"], [text_part("\n</tool_response>")], gap="")
    return {"role": "user", "content": parts}


def _merged(turns: list[Turn]) -> Turn:
    """With the last one's role."""
    merged = {key: value for turn in turns for key, value in turn.items()}
    merged["content"] = joined(*(turn["content"] for turn in turns))
    if calls := [call for turn in turns for call in _calls(turn)]:
        merged["tool_calls"] = calls
    if reasoning := "\n\n".join(turn["thinking"] for turn in turns if "thinking" in turn):
        merged |= dict.fromkeys(REASONING_KEYS, reasoning)
    return merged


def _with_results(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    starts = [at for at, turn in enumerate(turns) if not (at and _is_result(turn))]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        yield turns[start], turns[start + 1 : end]


def _each_call(turns: list[Turn], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Turn]:
    return [turn | {"tool_calls": list(map(change, _calls(turn)))} if _calls(turn) else turn for turn in turns]


def _each_arguments(turns: list[Turn], change: Callable[[Any], Any]) -> list[Turn]:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return _each_call(turns, changed)
