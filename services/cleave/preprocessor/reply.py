"""Says what a prompt's reply holds: its reasoning, its tool calls and its grammar."""

from hashlib import sha256

from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.chats import ChatReader
from cleave.preprocessor.grammar import GrammarBuilder
from cleave.preprocessor.preparation import PreparedJobs
from cleave.preprocessor.reasoning import job_reasoning
from cleave.text import forms
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Chat, Prompt, Request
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
        shared, tools = preparation.shared, chat.tools if chat else None
        job.continues_text = chat is None or chat.continued
        reasoning, turn = None, ""
        if self._chats.reasoning_parser:
            turn = chat.last_turn() if chat else self._tokenizer.decode(job.token_ids)
            reasoning = job_reasoning(self._chats.reasoning_parser, request.reasoning, turn)
            job.reasoning.CopyFrom(reasoning)
        no_answer = shared.HasField("response_max_tokens") and shared.response_max_tokens == 0
        if no_answer and (reasoning is None or reasoning.state == JobReasoning.CLOSED):
            job.sampling.max_tokens = job.sampling.min_tokens = 0
        if tools and not tools.required and not self._chats.reads_calls:
            tools = None
        if tools and tools.callable:
            names = [function.name for function in tools.callable]
            parser = self._chats.tool_parser or forms.HERMES
            job.tool_use.CopyFrom(ToolUse(parser=parser, names=names, parallel=tools.parallel))
        answer = self._grammars.answer_rule(reasoning, turn)
        key = answer, _tools_key(prompt.chat) if tools and tools.callable else None
        return preparation.grammar(key, lambda: self._grammars.build(request.format, tools, answer, request.cache_salt))


def _tools_key(chat: Chat) -> bytes:
    parallel = chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else None
    tools = Chat(tools=chat.tools, tool_choice=chat.tool_choice, parallel_tool_calls=parallel)
    return sha256(tools.SerializeToString()).digest()
