"""The stated limits on a request, the same over HTTP and gRPC. The limit on its size is --max-body-bytes."""

from array import array
from itertools import accumulate

from cleave.errors import InvalidRequest
from cleave.v1.inference_pb2 import Chat, OutputFormat, Request, Sampling

JSON_DEPTH = 128
JSON_CONTAINERS = 250_000
JSON_VALUES = 4_000_000
TOKEN_IDS = JSON_VALUES
PROMPTS = 2048
N = 128
CHOICES = 4096
MESSAGES = 10_000
CONTENT_PARTS = 50_000
TOOL_CALLS = 20_000
TOOLS = 1024
STOPS = 256
STOP_LENGTH = 4096
STOP_TOKEN_IDS = 4096
LOGIT_BIAS = 16_384
BAD_WORDS = 4096
BAD_WORD_LENGTH = 256
BAD_TOKENS = 16_384
FORMAT_OPTIONS = 16_384
GRAMMAR_LENGTH = 1 << 20
TOOLS_LENGTH = 4 << 20
TEMPLATE_ARGUMENTS_LENGTH = 4 << 20
PROCESSOR_ARGUMENTS_LENGTH = 1 << 16
SENTENCE_LENGTH = 4096
NAME_LENGTH = 1024
# Of generated tokens, in a reply that is not streamed. Each alternative counts.
WHOLE_LOGPROBS = 1 << 23

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def exceeded(param: str, most: int, unit: str) -> InvalidRequest:
    subject = f"`{param}`" if param else "The request"
    return InvalidRequest(f"{subject} is over the limit of {most} {unit}.", param=param)


def without_escapes(text: bytes) -> bytes:
    """JSON in which every quotation mark begins or ends a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text


def check_json(text: bytes, param: str) -> None:
    """Measures JSON without parsing it, since the parsed form of `[[],[],...]` is many times its size."""
    marks = without_escapes(text).translate(None, _NOT_STRUCTURE)
    # A value brings at most two strings, itself and its key. This bounds the split that follows.
    _at_most(param, marks.count(b'"') // 4, JSON_VALUES, "JSON values")
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    _at_most(param, outside_strings.count(b",") + 1, JSON_VALUES, "JSON values")
    steps = outside_strings.translate(_DEPTH_STEPS, b",")
    depth = max(accumulate(array("b", steps[: 2 * JSON_CONTAINERS])), default=0)
    _at_most(param, depth, JSON_DEPTH, "levels of JSON nesting")
    _at_most(param, steps.count(1), JSON_CONTAINERS, "JSON arrays and objects")


def check_request(request: Request) -> None:
    """Raises InvalidRequest for the first limit that the request passes."""
    _at_most("model", len(request.model), NAME_LENGTH, "characters")
    _at_most("cache_salt", len(request.cache_salt), NAME_LENGTH, "characters")
    _at_most("prompt", len(request.prompts), PROMPTS, "items")
    check_tokens(sum(len(prompt.tokens.ids) for prompt in request.prompts), "prompt")
    _at_most("n", request.sampling.n, N, "choices")
    _at_most("n", request.sampling.n * len(request.prompts), CHOICES, "choices over all the prompts")
    _at_most("think_stop_sentence", len(request.reasoning.think_stop_sentence), SENTENCE_LENGTH, "characters")
    _check_sampling(request.sampling)
    _check_format(request.format)
    _check_chats([prompt.chat for prompt in request.prompts if prompt.HasField("chat")])


def check_tokens(count: int, param: str) -> None:
    _at_most(param, count, TOKEN_IDS, "token ids")


def _check_sampling(sampling: Sampling) -> None:
    _at_most("stop", len(sampling.stop), STOPS, "items")
    _at_most("stop", max(map(len, sampling.stop), default=0), STOP_LENGTH, "characters in one string")
    _at_most("stop_token_ids", len(sampling.stop_token_ids), STOP_TOKEN_IDS, "items")
    _at_most("logit_bias", len(sampling.logit_bias), LOGIT_BIAS, "items")
    _at_most("bad_words", len(sampling.bad_words), BAD_WORDS, "items")
    _at_most("bad_words", max(map(len, sampling.bad_words), default=0), BAD_WORD_LENGTH, "characters in one word")
    _at_most("bad_words_token_ids", len(sampling.bad_words_token_ids), BAD_TOKENS, "items")
    _check_json_fields("logits_processors_args", [sampling.logits_processors_args], PROCESSOR_ARGUMENTS_LENGTH)


def _check_format(output: OutputFormat) -> None:
    options = output.choice.options
    _at_most("response_format", len(options), FORMAT_OPTIONS, "options")
    length = len(output.regex) + len(output.grammar) + sum(map(len, options))
    _at_most("response_format", length, GRAMMAR_LENGTH, "characters")
    _check_json_fields("response_format", [output.json_schema], GRAMMAR_LENGTH)


def _check_chats(chats: list[Chat]) -> None:
    """Counts are totals: a gRPC request may hold several chats."""
    _at_most("messages", sum(len(chat.messages) for chat in chats), MESSAGES, "items")
    _at_most("tools", sum(len(chat.tools) for chat in chats), TOOLS, "items")
    _at_most("tool_choice", sum(len(chat.tool_choice.allowed) for chat in chats), TOOLS, "items")
    messages = [message for chat in chats for message in chat.messages]
    _at_most("messages", sum(len(message.content) for message in messages), CONTENT_PARTS, "content parts")
    _at_most("messages", sum(len(message.tool_calls) for message in messages), TOOL_CALLS, "tool calls")
    _check_json_fields("tools", [tool.parameters for chat in chats for tool in chat.tools], TOOLS_LENGTH)
    _check_json_fields("chat_template_kwargs", [chat.chat_template_kwargs for chat in chats], TEMPLATE_ARGUMENTS_LENGTH)
    for message in messages:
        for call in message.tool_calls:
            check_json(call.arguments.encode(), "messages")


def _check_json_fields(param: str, texts: list[str], most_characters: int) -> None:
    _at_most(param, sum(map(len, texts)), most_characters, "characters of JSON")
    for text in filter(None, texts):
        check_json(text.encode(), param)


def _at_most(param: str, count: int, most: int, unit: str) -> None:
    if count > most:
        raise exceeded(param, most, unit)
