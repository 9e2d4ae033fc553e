"""A template that searches the conversation for each message still takes steps in proportion to it."""

import random

import jinja2
import pytest

from cleave.errors import ContextLengthExceeded
from cleave.preprocessor import loops
from cleave.preprocessor.template import ChatTemplate
from tests.formats.conversations import ANSWER, ASK, LOOP
from tests.formats.serving import as_chat
from tests.formats.templates import PUBLISHED


def for_each_message(search):
    start = "{% for m in messages %}{% set i = loop.index0 %}{% set s = namespace(done=false, n=0) %}"
    return start + search + "{{ m.content }} {{ s.done }} {{ s.n }};{% endfor %}"


LATER = "{% for x in messages[i + 1:] %}"
ANSWERS = "x.role == 'assistant' and not x.tool_calls"
SEARCHES = [
    "{% for j in range(i - 1, -1, -1) %}{% if not s.done %}{% set s.n = j %}"
    "{% set s.done = messages[j].role != 'tool' %}{% endif %}{% endfor %}",
    "{% for j in range(i + 1, messages|length) %}{% if s.done %}{% elif messages[j].role != 'tool' %}"
    "{% set s.done = true %}{% else %}{{ j }}{% endif %}{% endfor %}",
    LATER + "{% if " + ANSWERS + " %}{% set s.done = true %}{% endif %}{% endfor %}",
]
# These are like them, but every step counts, or the search begins elsewhere.
OTHERS = [
    LATER + "{% if " + ANSWERS + " %}{% set s.n = s.n + 1 %}{% endif %}{% endfor %}",
    LATER + "{% if x.role == m.role %}{% set s.done = true %}{% endif %}{% endfor %}",
    LATER + "{% if loop.last %}{{ x.role }}{% endif %}{% endfor %}",
    LATER + "{% if s.done %}{{ loop.length }}{% else %}{% set s.done = true %}{% endif %}{% endfor %}",
    LATER + "{% if s.done %}!{% elif " + ANSWERS + " %}{% set s.done = true %}{% endif %}{% endfor %}",
    LATER + "{% if s.done %}!{% endif %}{% else %}none{% endfor %}",
    "{% for x in messages[-i:] %}{% if " + ANSWERS + " %}{% set s.done = true %}{% endif %}{% endfor %}",
    "{% for x in messages[:i][i // 2:] %}{% if " + ANSWERS + " %}{% set s.done = true %}{% endif %}{% endfor %}",
]


@pytest.mark.parametrize("search", SEARCHES + OTHERS)
def test_the_rendering_is_that_of_plain_jinja(search):
    source = for_each_message(search)
    ours, plain = ChatTemplate(source, {}), jinja2.Template(source)
    for seed in range(50):
        messages = random.Random(seed).choices([ASK, ANSWER, *LOOP, *LOOP], k=seed % 12)
        assert ours.render({"messages": messages}) == plain.render(messages=messages), seed


@pytest.mark.parametrize("name", [*map(for_each_message, SEARCHES), *PUBLISHED], ids=lambda name: name[-30:])
def test_steps_grow_with_the_messages_and_not_with_their_square(serve, monkeypatch, name):
    monkeypatch.setattr(loops, "MOST_STEPS", 10 * 200)
    for messages in ([ASK, *LOOP * 100], [*[ASK, ANSWER] * 100, ASK]):
        assert serve(name).text(as_chat(messages)).count(messages[-1]["content"]) >= 100


def test_any_other_template_is_refused_at_the_limit_and_not_tried_again(serve, monkeypatch):
    model, renderings, state = serve(for_each_message(OTHERS[0])), [], loops.LoopState
    monkeypatch.setattr(loops, "MOST_STEPS", 2000)
    monkeypatch.setattr(loops, "LoopState", lambda: renderings.append(1) or state())
    refusal = model.refusal(as_chat([ASK, ANSWER] * 100))
    assert (type(refusal), "limit of 2000 steps" in refusal.message, renderings) == (ContextLengthExceeded, True, [1])
