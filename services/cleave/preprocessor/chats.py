"""A model's chat templates, and the formats that it replies in."""

from cleave.checkpoint.source import Checkpoint
from cleave.errors import InvalidRequest
from cleave.formats.choice import call_format, reasoning_format
from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.conversation import read_conversation
from cleave.preprocessor.dialect import Dialect
from cleave.preprocessor.template import load_templates
from cleave.preprocessor.tools import checked_tools
from cleave.settings import Settings
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Chat, Reasoning


class ChatReader:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        templates = load_templates(settings, checkpoint, tokenizer.named_tokens)
        sources = "".join(template.source for template in templates.values())
        self.template_source = templates["default"].source if "default" in templates else ""
        generates = checkpoint.config.generates
        self.reasoning = reasoning_format(settings.reasoning_parser, sources, tokenizer) if generates else None
        self.calls = call_format(settings.tool_call_parser, sources)  # None: the model has no form that is known
        self.reads_calls = settings.tool_call_parser != "none"
        self._dialects = {
            name: Dialect(template, self.reasoning, self.calls, reads_calls=self.reads_calls)
            for name, template in templates.items()
        }
        names = [form and form.name for form in (self.reasoning, self.calls)]
        self.facts = sources, names, self.reads_calls, settings.allow_special_tokens

    def render(self, chat: Chat, reasoning: Reasoning) -> RenderedChat:
        dialect = (self._dialects.get("tool_use") if chat.tools else None) or self._dialects.get("default")
        if dialect is None:
            raise InvalidRequest(
                "This model has no chat template. Send plain text, or start the server with --chat-template.",
                param="messages",
            )
        tools = checked_tools(chat, trained=self.calls is not None)
        conversation = read_conversation(chat, tools, reasoning, dialect.template)
        return RenderedChat(conversation, tools, dialect, self._tokenizer)
