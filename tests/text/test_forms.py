"""Which forms of reasoning and tool call a model is taken to write."""

import pytest

from cleave.settings import Settings
from cleave.text.forms import reasoning_parser, tool_parser
from cleave.text.tokenizer import load_tokenizer
from tests.postprocessor.replies import write_model
from tests.tokenizers import write_byte_level

THINKS = ("<think>", "</think>")


@pytest.mark.parametrize(
    ("model_type", "added", "template", "flags", "forms"),
    [
        ("llama", (), "{{ messages }}", {}, ("", "")),
        ("qwen2", (), "<tool_call>", {}, ("", "hermes")),
        ("qwen2", (), "</think>", {}, ("think", "")),
        ("qwen3", THINKS, "<think></think><tool_call>", {}, ("think", "hermes")),
        ("qwen3", THINKS, "<tool_call><function=", {}, ("", "")),
        ("qwen3", THINKS, "", {}, ("think", "")),
        ("qwen3", (), "", {}, ("", "")),
        ("smollm3", THINKS, "<think><tool_call>", {}, ("think", "smollm3")),
        ("ernie4_5", THINKS, "<think><tool_call>", {}, ("think", "ernie")),
        ("ernie4_5", THINKS, "<think><response><tool_call>", {}, ("ernie-x1", "ernie-x1")),
        ("qwen3", THINKS, "<think><tool_call>", {"reasoning_parser": "none", "tool_call_parser": "none"}, ("", "")),
        ("llama", (), "", {"reasoning_parser": "deepseek-r1", "tool_call_parser": "qwen"}, ("think", "hermes")),
        ("llama", (), "", {"reasoning_parser": "ernie-x1", "tool_call_parser": "ernie"}, ("ernie-x1", "ernie")),
    ],
)
def test_forms_come_from_the_flags_or_else_from_the_model(tmp_path, model_type, added, template, flags, forms):
    checkpoint = write_model(tmp_path, write_byte_level, model_type=model_type, added=added)
    given = (Settings(**flags), checkpoint, load_tokenizer(checkpoint), template)
    assert (reasoning_parser(*given), tool_parser(*given)) == forms
