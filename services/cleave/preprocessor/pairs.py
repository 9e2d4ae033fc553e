"""Joins a query and a document into the one prompt that a reranker reads."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import tokenizers

from cleave.checkpoint.source import Checkpoint
from cleave.errors import InvalidRequest, StartupError
from cleave.preprocessor.prompt import PromptEncoder, TokenRoom
from cleave.preprocessor.template import ChatTemplate, load_templates
from cleave.settings import Settings
from cleave.text.tokenizer import Tokenizer
from cleave.v1.job_pb2 import Job

# The prompt that Qwen3-Reranker was trained on.
QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_SLOT = re.compile("\0(instruction|query|document)\0")
_OPENING = 80  # characters of a template that no real query begins with
_CHARACTERS_PER_TOKEN = 96  # more than any real text has


class Pair(NamedTuple):
    query: str
    document: str
    instruction: str
    document_tokens: int | None  # the most to keep


class PairEncoder(ABC):
    """Special tokens' text in a pair stays text, unless `allow_special`."""

    def __init__(self, tokenizer: Tokenizer, allow_special: bool) -> None:
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(tokenizer)
        self._allow_special = allow_special

    @abstractmethod
    def encode(self, pair: Pair, room: TokenRoom) -> Job: ...

    def _tokens(self, parts: Sequence[tuple[str, bool]], room: TokenRoom) -> list[int]:
        """Of texts end to end, each with whether it is a user's."""
        most = (room.context + 1) * _CHARACTERS_PER_TOKEN
        if not room.truncate and (size := max(len(text) for text, _ in parts)) > most:
            raise room.exceeded(f"{size} characters")
        parts = [(text[:most], given) for text, given in parts]
        ends = accumulate(len(text) for text, _ in parts)
        given = [range(end - len(text), end) for (text, given), end in zip(parts, ends, strict=True) if given]
        text = "".join(text for text, _ in parts)
        found = () if self._allow_special else (match.start() for match in self._tokenizer.find_special(text))
        literal = {place for place in found if any(place in span for span in given)}
        return list(self._encoder.encode(text, room, special=False, literal=literal)[0])


class Segments(PairEncoder):
    """As the tokenizer lays a pair out, such as [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Tokenizer, allow_special: bool, checkpoint: Checkpoint) -> None:
        super().__init__(tokenizer, allow_special)
        if (spec := checkpoint.read_json("tokenizer.json")) is None:
            raise StartupError(f"{checkpoint.folder} has no tokenizer.json, which says how a pair is laid out.")
        model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
        layout = json.dumps({"model": model, "post_processor": spec.get("post_processor")})
        probe = tokenizers.Tokenizer.from_str(layout).encode("a", "a")
        first, second = (place for place, special in enumerate(probe.special_tokens_mask) if not special)
        self._around: list[list[int]] = [probe.ids[:first], probe.ids[first + 1 : second], probe.ids[second + 1 :]]
        # Tokens of segment 1 beside the document's own, if the document is of that segment.
        self._second: int | None = sum(probe.type_ids) - 1 if probe.type_ids[second] else None

    def encode(self, pair: Pair, room: TokenRoom) -> Job:
        _refuse_instruction(pair)
        before, between, after = self._around
        each = TokenRoom(room.context, room.param, room.context, room.truncate)
        query, document = (self._tokens([(text, True)], each) for text in (pair.query, pair.document))
        document, spare = document[: pair.document_tokens], sum(map(len, self._around))
        left = room.limit - spare
        if len(query) + len(document) > left:
            if not room.truncate:
                raise room.exceeded(f"{len(query) + len(document) + spare} tokens")
            if left < 2:
                raise _no_room(room)
            # The longer one is cut first, as in transformers.
            query = query[: max(left - len(document), (left + (len(query) > len(document))) // 2)]
            document = document[: left - len(query)]
        second = 0 if self._second is None else self._second + len(document)
        return Job(token_ids=[*before, *query, *between, *document, *after], second_segment=second)


class Templated(PairEncoder):
    """In a Jinja template, which is run once with slots for the texts, so that their places are known."""

    def __init__(self, tokenizer: Tokenizer, allow_special: bool, template: ChatTemplate) -> None:
        super().__init__(tokenizer, allow_special)
        # Without and with an instruction: the template's own texts, with a slot's name between each two.
        self._forms = [_SLOT.split(_with_slots(template, instructed)) for instructed in (False, True)]
        for slots in (form[1::2] for form in self._forms):
            if "query" not in slots or slots.count("document") != 1 or slots[-1] != "document":
                raise StartupError("A reranker's template must write the query, and after it the document, once.")

    def encode(self, pair: Pair, room: TokenRoom) -> Job:
        *form, ending = self._forms[bool(pair.instruction)]
        if "instruction" not in form[1::2]:
            _refuse_instruction(pair)
        if len(form[0]) >= _OPENING and pair.query.startswith(form[0][:_OPENING]):
            raise InvalidRequest(
                "`query` holds the model's prompt, which the server adds. Send the query alone.", param="query"
            )
        parts = [(getattr(pair, text), True) if place % 2 else (text, False) for place, text in enumerate(form)]
        if not room.truncate:
            return Job(token_ids=self._tokens([*parts, (ending, False)], room))
        # Only the document is cut: the model answers after the prompt's last tokens.
        end, start = self._tokenizer.encode(ending), len(self._tokens(parts[:-1], room))
        if start + len(end) >= room.limit:
            raise _no_room(room)
        keep = min(room.limit - len(end), start + (pair.document_tokens or room.limit))
        token_ids = self._tokens(parts, room)
        if len(token_ids) >= keep:
            return Job(token_ids=token_ids[:keep] + end)
        return Job(token_ids=self._tokens([*parts, (ending, False)], room))


def pair_encoder(settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> PairEncoder:
    assert checkpoint.classifier is not None
    allow_special = settings.allow_special_tokens
    template = load_templates(settings, checkpoint, tokenizer.named_tokens).get("default")
    if template and template.mentions("query") and template.mentions("document"):
        return Templated(tokenizer, allow_special, template)
    if checkpoint.classifier.qwen3_prompt:
        return Templated(tokenizer, allow_special, ChatTemplate(QWEN3_TEMPLATE, tokenizer.named_tokens))
    if checkpoint.classifier.tokens:
        raise StartupError(
            "This reranker needs a prompt. Give --chat-template, for messages with the roles query and document."
        )
    return Segments(tokenizer, allow_special, checkpoint)


def _with_slots(template: ChatTemplate, instructed: bool) -> str:
    """With the roles that vLLM and sentence-transformers give."""
    roles = {"system": "instruction"} if instructed else {}
    roles |= {"query": "query", "document": "document"}
    messages = [{"role": role, "content": f"\0{slot}\0"} for role, slot in roles.items()]
    instruction = {"instruction": "\0instruction\0"} if instructed else {}
    try:
        return template.render({"messages": messages, "add_generation_prompt": True, **instruction})
    except InvalidRequest as error:
        raise StartupError(f"The template cannot write a query and a document. {error.message}") from None


def _refuse_instruction(pair: Pair) -> None:
    if pair.instruction:
        raise InvalidRequest("This model takes no `instruction`.", param="instruction")


def _no_room(room: TokenRoom) -> InvalidRequest:
    return InvalidRequest(f"In {room.limit} tokens, `query` leaves no room for a document.", param="query")
