"""Keeps a chat template's loops from taking time in the square of a conversation's length.

Plain Jinja has no `break`, so a template's search runs to the end of the messages, once for each message. The rewrites
here change no rendering. What they do not catch is counted, and refused past a limit.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context

from cleave.errors import ContextLengthExceeded

MOST_STEPS = 1_000_000  # of all loops, in one rendering
STATE = "loops of this rendering"  # a variable that no template can name


class LoopState:
    def __init__(self) -> None:
        self.steps = 0
        # For each search: what it last went through, and the places there that it found nothing in.
        self.searched: dict[int, tuple[Sequence[Any], range]] = {}


@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    state: LoopState = context[STATE]
    for item in items:
        state.steps += 1
        if state.steps > MOST_STEPS:
            raise ContextLengthExceeded(
                f"The conversation is over the limit of {MOST_STEPS} steps in the chat template's loops. Shorten it.",
                param="messages",
            )
        yield item


@pass_context
def _unsearched(context: Context, items: Sequence[Any], start: int, search: int) -> Iterator[Any]:
    """`items[start:]`, without those that this search has already passed over."""
    state: LoopState = context[STATE]
    first = range(len(items))[start:].start
    last_items, passed = state.searched.get(search, ((), range(0)))
    for at in range(passed.stop if last_items is items and first in passed else first, len(items)):
        state.searched[search] = items, range(first, at)
        yield items[at]


FILTERS = {"cleave.counted": _counted, "cleave.unsearched": _unsearched}


def with_short_loops(template: nodes.Template) -> nodes.Template:
    for number, loop in enumerate(list(template.find_all(nodes.For))):
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as branch], else_=[], test=None):
                if not loop.recursive and (names := _names_read(branch.test)) is not None:
                    if names == {item}:
                        _end_when_found(loop, branch, number)
                    elif names.isdisjoint({item, "loop"}):
                        _end_when_idle(branch)
        loop.iter = _filtered(loop.iter, "cleave.counted")
    return template


def _end_when_idle(branch: nodes.If) -> None:
    """The test is not of the item, so after one step that does nothing, no other does anything."""
    if not branch.body:
        branch.body = [nodes.Break()]
    elif not (branch.elif_ or branch.else_):
        branch.else_ = [nodes.Break()]


def _end_when_found(loop: nodes.For, branch: nodes.If, number: int) -> None:
    """The test is of the item alone. If it only raises a flag, one item that passes is enough."""
    match branch:
        case nodes.If(body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const())], elif_=[], else_=[]):
            branch.body.append(nodes.Break())
            match loop.iter:
                case nodes.Getitem(node=items, arg=nodes.Slice(start=nodes.Expr() as start, stop=None, step=None)):
                    loop.iter = _filtered(items, "cleave.unsearched", start, nodes.Const(number))


def _names_read(test: nodes.Node) -> set[str] | None:
    """None for a test that calls something, and so may not give the same twice."""
    parts = [test, *test.find_all(nodes.Node)]
    if any(isinstance(part, nodes.Call | nodes.Filter) for part in parts):
        return None
    return {part.name for part in parts if isinstance(part, nodes.Name)}


def _filtered(value: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)
