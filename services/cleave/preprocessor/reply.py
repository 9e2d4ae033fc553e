"""Says what a prompt's reply holds: its reasoning, its tool calls and its grammar."""

from collections.abc import Callable
from hashlib import sha256

import orjson

from cleave.errors import InvalidRequest
from cleave.formats.base import CallFormat
from cleave.formats.choice import HERMES, frame_of
from cleave.formats.outline import Outline
from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.chats import ChatReader
from cleave.preprocessor.grammar import GrammarBuilder, ReplyForm
from cleave.preprocessor.preparation import PreparedJobs
from cleave.preprocessor.reasoning import job_reasoning
from cleave.preprocessor.respelling import in_order_of
from cleave.preprocessor.starts import ReplyStart, carry_on, chat_start, text_start
from cleave.preprocessor.tools import Tools
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Chat, OutputFormat, Prompt, Request
from cleave.v1.job_pb2 import Job, JobReasoning, ToolUse


class ReplyShaper:
    def __init__(self, chats: ChatReader, tokenizer: Tokenizer) -> None:
        self._chats = chats
        self._tokenizer = tokenizer
        self._grammars = GrammarBuilder(tokenizer)

    def shape(
        self, job: Job, preparation: PreparedJobs, request: Request, prompt: Prompt, chat: RenderedChat | None
    ) -> str:
        """Fills in the prompt's own job, and gives its grammar."""
        shared, reasoning, calls = preparation.shared, self._chats.reasoning, self._chats.calls or HERMES
        job.continues_text = chat is None or chat.continued
        start = ReplyStart()
        if chat and (reasoning or chat.continued):
            start = chat_start(chat, reasoning)
        elif reasoning:
            start = text_start(self._tokenizer.decode(job.token_ids), reasoning, self._tokenizer)
        if reasoning:
            job.reasoning.CopyFrom(job_reasoning(reasoning.name, request.reasoning, start.state))
        no_answer = shared.HasField("response_max_tokens") and shared.response_max_tokens == 0
        if no_answer and (reasoning is None or start.state == JobReasoning.CLOSED):
            job.sampling.max_tokens = job.sampling.min_tokens = 0

        tools = (
            chat.tools if chat and chat.tools.callable and (chat.tools.required or self._chats.reads_calls) else None
        )
        if tools:
            job.tool_use.CopyFrom(_tool_use(tools, calls, prompt.chat))
        spaced = start.state == JobReasoning.OPEN or bool(reasoning and reasoning.newline and not job.continues_text)
        form = ReplyForm(calls, frame_of(reasoning, calls if tools else None), spaced)
        key = spaced, _tools_key(prompt.chat) if tools else None

        def build(schema: str = "") -> str:
            """With that in place of the request's own."""
            output = OutputFormat(json_schema=schema) if schema else request.format
            return preparation.grammar(
                (key, schema), lambda: self._grammars.build(output, tools, form, request.cache_salt)
            )

        if (grammar := build()) and start.text:
            grammar, start, token_ids = self._carried_on(start, request.format, build)
            job.grammar_start.extend(token_ids)
        if tools or form.frame.markers:
            job.answer_start = start.text
        return grammar

    def _carried_on(
        self, start: ReplyStart, output: OutputFormat, build: Callable[[str], str]
    ) -> tuple[str, ReplyStart, list[int]]:
        in_json = bool(output.json_schema or output.json_object)
        for reordered in (False, True) if output.json_schema else (False,):
            grammar = build(in_order_of(start.answer, output.json_schema) if reordered else "")
            if found := carry_on(start, self._grammars.matcher(grammar), self._tokenizer, in_json=in_json):
                return grammar, *found
        raise InvalidRequest(
            "The final message cannot be continued in the format that is asked for: no such reply begins with it.",
            param="continue_final_message",
        )


def _tool_use(tools: Tools, calls: CallFormat, chat: Chat) -> ToolUse:
    use = ToolUse(parser=calls.name, names=[function.name for function in tools.callable], parallel=tools.parallel)
    use.earlier_calls = sum(len(message.tool_calls) for message in chat.messages)
    if calls.typed:
        types = {function.name: Outline(function.parameters).parameter_types() for function in tools.callable}
        use.types = orjson.dumps(types).decode()
    return use


def _tools_key(chat: Chat) -> bytes:
    parallel = chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else None
    tools = Chat(tools=chat.tools, tool_choice=chat.tool_choice, parallel_tool_calls=parallel)
    return sha256(tools.SerializeToString()).digest()
