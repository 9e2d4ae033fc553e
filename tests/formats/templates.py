"""Small chat templates, one for each format, with the habits that its family's have. And the publishers' own, if given.

CLEAVE_PUBLISHED names a folder whose `templates/` holds those, as .jinja files.
"""

import os
from pathlib import Path

JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}'
VALUE = "{{ v if v is string else v|tojson }}"
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') == (loop.index is even) %}{{ raise_exception('Take turns.') }}{% endif %}{% endfor %}"
)
SHORT_ID = "{% if c.id|length != 9 %}{{ raise_exception('Nine characters.') }}{% endif %}"
ONE_CALL = "{% if loop.index > 1 %}{{ raise_exception('One call.') }}{% endif %}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v|dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)
TOOLS = "{% if tools %}<|im_start|>tools {{ tools|tojson }}<|im_end|>{% endif %}"
OPENS = "{{ '</think>' if enable_thinking is false else '<think>' }}"


def template(call="", *, first="", last="", head=TOOLS, opening="", turns="messages", text="{{ m.content }}"):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    source = (
        f"{head}{{% for m in {turns} %}}<|im_start|>{{{{ m.role }}}} {text}"
        f"{{% if m.tool_calls %}}{first}{calls}{last}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant {opening}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")


ONLY_TEXT = "{{ '' if m.tool_calls else m.content }}"
FIRST_SYSTEM = "messages if m.role != 'system' or m is sameas messages[0]"
HERMES_CALL = f"<tool_call>\n{JSON_CALL}}}\n</tool_call>"
DEEPSEEK = {"first": "<｜tool▁calls▁begin｜>", "last": "<｜tool▁calls▁end｜>", "head": ""}

OWN = {
    "hermes": template(HERMES_CALL, opening="{{ '<think></think>' if enable_thinking is false else '' }}"),
    "hermes that needs tools": template(
        HERMES_CALL,
        head="{% for t in tools %}{{ t.function.description + (t|tojson) }}{% endfor %}",
        text=ONLY_TEXT,
    ),
    "ernie": template(HERMES_CALL, head=TOOLS + "{# <response> #}", opening=OPENS),
    "llama": template(
        ONE_CALL + JSON_CALL.replace('"arguments"', '"parameters"') + "}",
        head=TOOLS + "{# <|start_header_id|> ipython #}",
        text=ONLY_TEXT,
    ),
    "granite": template(head=TOOLS + "{# <|start_of_role|> <|tool_call|> <think> <response> #}{{ thinking or '' }}"),
    "qwen": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments|items %}<parameter={{ k }}>\n"
        + VALUE
        + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        head=TOOLS + "{{ raise_exception('First.') if messages[1:]|selectattr('role', 'eq', 'system')|list else '' }}",
        opening=OPENS,
    ),
    "glm": template(
        "<tool_call>{{ f.name }}{% for k, v in f.arguments|items %}<arg_key>{{ k }}</arg_key>\n<arg_value>"
        + VALUE
        + "</arg_value>{% endfor %}</tool_call>",
        opening="{{ '<think></think>' if enable_thinking is false else '' }}",
    ),
    "deepseek": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments|tojson }}<｜tool▁call▁end｜>", **DEEPSEEK
    ),
    "r1": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ f.arguments|tojson }}\n```"
        "<｜tool▁call▁end｜>",
        turns=FIRST_SYSTEM,
        opening=OPENS,
        **DEEPSEEK,
    ).replace("if add_generation_prompt", "if add_generation_prompt and messages[-1].role != 'tool'"),
    "kimi": template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments|tojson }}<|tool_call_end|>",
        first="<|tool_calls_section_begin|>",
        last="<|tool_calls_section_end|>",
    ),
    "mistral": template(
        SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments|tojson }}",
        head=ALTERNATING + TOOLS + "{# [THINK] #}",
        text=ONLY_TEXT,
    ),
    "nemo": template(
        SHORT_ID + JSON_CALL + ', "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}',
        first="[TOOL_CALLS][",
        last="]",
        head=ALTERNATING + TOOLS,
        turns="messages if m.role != 'system'",
        text="{{ messages[0].content + '\\n\\n' if loop.last "
        "and (m.role, messages[0].role) == ('user', 'system') else '' }}" + ONLY_TEXT,
    ),
    "gemma": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        head=GEMMA_VALUE + TOOLS + "{# <|channel> #}",
    ),
    "harmony": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments|tojson }}"
        "<|call|>{% endif %}",
        turns=FIRST_SYSTEM,
        text="{{ '' if m.tool_calls else '<|channel|>final<|message|>' + m.content }}",
    ).replace("<|im_start|>", "<|start|>"),
    "unknown form": template("call {{ f.name }} with {{ f.arguments|items|list }}"),
    "user and assistant alone": template(
        head="{% for m in messages %}{{ '' if m.role == loop.cycle('user', 'assistant') else 1 / 0 }}{% endfor %}"
    ),
}

_FOLDER = os.environ.get("CLEAVE_PUBLISHED")
PUBLISHED = {
    path.stem: path.read_text(encoding="utf-8") for path in sorted(Path(_FOLDER).glob("templates/*.jinja"))
} if _FOLDER else {}  # fmt: skip
TEMPLATES = OWN | PUBLISHED
