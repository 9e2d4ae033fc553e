"""A model's chat templates, and the formats that it replies in."""

from cleave.checkpoint.source import Checkpoint
from cleave.errors import InvalidRequest
from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.conversation import read_conversation
from cleave.preprocessor.dialect import Dialect
from cleave.preprocessor.template import load_templates
from cleave.preprocessor.tools import checked_tools
from cleave.settings import Settings
from cleave.text import forms
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Chat, Reasoning


class ChatReader:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        templates = load_templates(settings, checkpoint, tokenizer.named_tokens)
        self._dialects = {name: Dialect(template) for name, template in templates.items()}
        sources = "".join(template.source for template in templates.values())
        self.template_source = templates["default"].source if "default" in templates else ""
        self.reasoning_parser = forms.reasoning_parser(settings, checkpoint, tokenizer, sources)
        self.tool_parser = forms.tool_parser(settings, checkpoint, tokenizer, sources)
        self.reads_calls = settings.tool_call_parser != "none"
        self.facts = sources, self.reasoning_parser, self.tool_parser, settings.allow_special_tokens

    def render(self, chat: Chat, reasoning: Reasoning) -> RenderedChat:
        dialect = (self._dialects.get("tool_use") if chat.tools else None) or self._dialects.get("default")
        if dialect is None:
            raise InvalidRequest(
                "This model has no chat template. Send plain text, or start the server with --chat-template.",
                param="messages",
            )
        tools = checked_tools(chat, trained=bool(self.tool_parser))
        conversation = read_conversation(chat, tools, reasoning, dialect.template)
        return RenderedChat(conversation, tools, dialect, self._tokenizer)
