"""Prints transformers' rendering of each conversation under each published template, or null where it fails."""

import json

from transformers.utils import chat_template_utils

from tests.formats.conversations import CONVERSATIONS
from tests.formats.templates import PUBLISHED
from tests.reference.make_chats import Today


def render(source, messages, tools, variables):
    """Some templates take a call's turn only with a text, though clients send null."""
    listed = [{"type": "function", "function": each} for each in tools] or None
    for empty in (None, ""):
        try:
            (text,), _ = chat_template_utils.render_jinja_template(
                [[each | {"content": each["content"] or empty} for each in messages]],
                tools=listed,
                chat_template=source,
                add_generation_prompt=True,
                bos_token="<s>",
                eos_token="<|im_end|>",
                **variables,
            )
        except Exception:
            continue
        if "None" not in text:
            return text
    return None


if __name__ == "__main__":
    chat_template_utils.datetime = Today
    renderings = {
        f"{name}: {case}: {thinks}": render(source, *given, {} if thinks is None else {"enable_thinking": thinks})
        for name, source in PUBLISHED.items()
        for case, given in CONVERSATIONS.items()
        for thinks in (None, True, False)
    }
    print(json.dumps(renderings))
