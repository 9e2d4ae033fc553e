"""Finds out what one chat template can show, and gives it a conversation in a shape that loses nothing."""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from cleave.formats.base import CallFormat, ReasoningFormat
from cleave.formats.choice import HERMES
from cleave.preprocessor import adaptations
from cleave.preprocessor.adaptations import LEADS, Adaptation
from cleave.preprocessor.conversation import Conversation, Turn, joined, text_of, text_part
from cleave.preprocessor.listings import Listed, filled_in, tools_note, with_hidden_described
from cleave.preprocessor.probes import Habits
from cleave.preprocessor.skeleton import Skeleton, adapt
from cleave.preprocessor.template import ChatTemplate


@dataclass(frozen=True)
class Fit:
    """How one conversation is given to the template."""

    noted: bool  # its tools stand in Cleave's note, and the template gets none
    filled: bool
    adaptations: list[Adaptation]


class Dialect:
    def __init__(
        self, template: ChatTemplate, reasoning: ReasoningFormat | None, calls: CallFormat | None, *, reads_calls: bool
    ) -> None:
        self.template = template
        self.reasoning = reasoning
        self._habits = habits = Habits(template)
        self._calls = form = calls or HERMES
        # Calls in a form that is unknown would come back as text, so the model is taught another.
        self._teaches = calls is None and reads_calls
        self._calls_as_text: Adaptation = partial(adaptations.calls_as_text, form=form)
        needs = (
            (self._calls_as_text, not habits.shows_calls),
            (adaptations.text_arguments, not habits.takes_objects),
            (adaptations.results_as_user, not habits.shows_results),
            (adaptations.text_before_calls, habits.text_follows_results and form.follows_text),
            (adaptations.images_after_results, "tool" not in habits.roles_with_parts),
        )
        self._always: list[Adaptation] = [adaptation for adaptation, needed in needs if needed]
        # From the least change to the most.
        self._if_needed: list[Adaptation] = [
            adaptations.short_ids,
            adaptations.named_results,
            *([adaptations.object_arguments] if habits.takes_objects else []),
            adaptations.one_first_system,
            adaptations.later_systems_as_user,
            adaptations.stray_results_as_user,
            adaptations.merged_neighbours,
            adaptations.one_call_a_turn,
            adaptations.reasoning_in_text,
            *([adaptations.text_before_calls] if form.follows_text else []),
            partial(adaptations.system_in_user, last=habits.shows_system),
            adaptations.alternating,
            adaptations.text_in_own_turn,
            self._calls_as_text,
            adaptations.results_as_user,
            adaptations.merged_neighbours,
            adaptations.alternating,
            adaptations.user_first,
        ]

    def fits(self, conversation: Conversation) -> Iterator[Fit]:
        """The best first. The others are for a template that fails on these tools."""
        if not conversation.may_call or (self._habits.shows_tools and not self._teaches):
            chosen = self._adaptations(conversation, noted=False)
            yield Fit(noted=False, filled=False, adaptations=chosen)
            if conversation.tools:
                yield Fit(noted=False, filled=True, adaptations=chosen)
        if conversation.tools:
            yield Fit(noted=True, filled=False, adaptations=self._adaptations(conversation, noted=True))

    def render(self, conversation: Conversation, fit: Fit, ending: str = "", last_ending: str = "") -> str:
        """`last_ending` is added to the last turn, and `ending` to each of the others."""
        turns = adapt(self._with_note(conversation) if fit.noted else conversation.turns, fit.adaptations)
        if ending:
            turns = [*(_ended(turn, ending) for turn in turns[:-1]), turns[-1]]
        if last_ending:
            turns = [*turns[:-1], (_with_text if conversation.continued else _ended)(turns[-1], last_ending)]
        tools = [] if fit.noted else conversation.tools
        tools = [with_hidden_described(tool, self._habits.hidden_parameters) for tool in tools]
        text = self._render(turns, list(map(filled_in, tools)) if fit.filled else tools, conversation.variables)
        return text + self._missing_opening(turns[-1], conversation.variables)

    def _adaptations(self, conversation: Conversation, *, noted: bool) -> list[Adaptation]:
        taught = noted and conversation.may_call and self._teaches
        always = [self._calls_as_text, *self._always] if taught else self._always
        turns = adapt(self._with_note(conversation) if noted else conversation.turns, always)
        listed = bool(conversation.tools) and not noted and self._habits.shows_tools
        skeleton = Skeleton(turns, partial(self._render, variables=conversation.variables), listed=listed)
        return [*always, *skeleton.fewest(self._if_needed)]

    def _with_note(self, conversation: Conversation) -> list[Turn]:
        if not conversation.may_call:
            return conversation.turns
        first, *rest = conversation.turns
        note = [text_part(tools_note(conversation.tools, self._calls))]
        if first["role"] in ("system", "developer") and (rest or not conversation.continued):
            return [first | {"content": joined(first["content"], note)}, *rest]
        return [{"role": "system", "content": note}, first, *rest]

    def _render(self, turns: list[Turn], tools: list[Listed], variables: Mapping[str, Any]) -> str:
        if not any(LEADS in turn for turn in turns):
            return self._habits.render(turns, tools, variables)
        # The template has no place for text before calls. A sign in the first one's name shows where they begin.
        sign = new_sign()
        signed = [
            _renamed(turn, 0, f"{sign}{at:07}{{}}") | {"content": []} if LEADS in turn else turn
            for at, turn in enumerate(turns)
        ]
        pieces = re.split(rf"{sign}(\d{{7}})", self._habits.render(signed, tools, variables))
        # A template may name the call again at its result.
        firsts = {int(pieces[at + 1]): at for at in reversed(range(0, len(pieces) - 1, 2))}
        for number, at in firsts.items():
            before, opener, after = pieces[at].rpartition(self._calls.openers[0])
            text = text_of(turns[number]) + "\n" * (before.endswith("\n") and self._calls.own_lines)
            pieces[at] = before + text + opener + after if opener else after
        return "".join(pieces[::2])

    def _missing_opening(self, last: Turn, variables: Mapping[str, Any]) -> str:
        """R1's template opens no reply after a result, so the model would reason with no marker to tell it by."""
        silent = last["role"] == "tool" and self._habits.silent_after_results and not self._calls.goes_on
        if not (silent and self.reasoning and variables["add_generation_prompt"]):
            return ""
        question = [{"role": "user", "content": [text_part("a")]}]
        closed = self._render(question, [], {**variables, "add_generation_prompt": False})
        opening = self._render(question, [], variables)[len(closed) :]
        return opening if self.reasoning.opening in opening.rpartition(self.reasoning.closing)[2] else ""


def new_sign() -> str:
    """Marks a place in a rendering. Digits, because templates change the case of letters."""
    return f"{secrets.randbits(96):030}"


def _with_text(turn: Turn, text: str) -> Turn:
    return turn | {"content": joined(turn["content"], [text_part(text)], gap="")}


def _ended(turn: Turn, ending: str) -> Turn:
    """Text would change how a template shows a turn of calls, so there the last one's name takes it."""
    return _renamed(turn, -1, "{}" + ending) if "tool_calls" in turn else _with_text(turn, ending)


def _renamed(turn: Turn, index: int, pattern: str) -> Turn:
    calls = list(turn["tool_calls"])
    function = calls[index]["function"]
    calls[index] = calls[index] | {"function": function | {"name": pattern.format(function["name"])}}
    return turn | {"tool_calls": calls}
