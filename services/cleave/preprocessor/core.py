"""The one place where a request is checked against the model and becomes jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import xxhash

from cleave.checkpoint.source import Checkpoint
from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.kv.hashes import block_hashes
from cleave.preprocessor import options
from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.chats import ChatReader
from cleave.preprocessor.conversation import media_parts
from cleave.preprocessor.defaults import RequestDefaults
from cleave.preprocessor.media.expand import media_expander
from cleave.preprocessor.preparation import PreparedJobs, check_output
from cleave.preprocessor.prompt import PromptEncoder, TokenRoom
from cleave.preprocessor.reasoning import check_reasoning
from cleave.preprocessor.reply import ReplyShaper
from cleave.preprocessor.scoring import Scorer, wrong_kind
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.inference_pb2 import (
    Chat,
    Content,
    DetokenizeRequest,
    DetokenizeResponse,
    Prompt,
    Request,
    TokenizeResponse,
    TokenizerInfo,
)
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Pixels, PrepareRequest

# Clients tokenize long texts to learn how to cut them, so tokenizing goes past the context.
MIN_TOKENIZE_LIMIT = 1 << 18
FOREIGN_IDS = " LangChain's OpenAIEmbeddings sends OpenAI's ids, unless it is given check_embedding_ctx_length=False."


@dataclass
class _ReadPrompt:
    """One prompt on its way to a job."""

    job: Job  # the tokens and the media
    text: str | None = None  # None when only the tokens can tell it
    chat: RenderedChat | None = None
    pixels: dict[bytes, Pixels] = field(default_factory=dict)


class Preprocessor:
    """Synchronous, and safe to share between threads."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer = load_tokenizer(checkpoint)
        self._tokenizer_class = str((checkpoint.read_json("tokenizer_config.json") or {}).get("tokenizer_class") or "")
        self._defaults = RequestDefaults(settings, checkpoint.generation)
        self._encoder = PromptEncoder(tokenizer)
        self._media = media_expander(settings, checkpoint, tokenizer)
        self._chats = ChatReader(settings, checkpoint, tokenizer)
        self._replies = ReplyShaper(self._chats, tokenizer)
        self._scorer = Scorer(settings, checkpoint, tokenizer)
        # What makes one request into other jobs at another preprocessor of this model.
        facts = self._chats.facts, self._defaults.facts
        self.fingerprint = xxhash.xxh3_64_hexdigest(repr((facts, checkpoint.max_model_len)).encode())

    def prepare(self, call: PrepareRequest) -> PreparedJobs:
        *_, preparation = self.preparing(call)
        return preparation

    def preparing(self, call: PrepareRequest) -> Iterator[PreparedJobs]:
        """Gives the same preparation again after each prompt."""
        request = call.request
        shared = self._pooling_job(request) if call.pooling else self._generating_job(request)
        shared.MergeFrom(
            Job(
                request_id=call.request_id,
                priority=request.priority,
                cache_salt=request.cache_salt,
                adapter=call.adapter if call.adapter.digest else None,
                model_key=self._settings.member_key(self._checkpoint.key),
            )
        )
        preparation, all_tokens = PreparedJobs(shared), 0
        for index, prompt in enumerate(_prompts(request, pooling=call.pooling)):
            own = self.add_prompt(preparation, request, prompt, tokens_before=all_tokens)
            own.prompt_index = index
            all_tokens += len(own.token_ids)
            yield preparation

    def add_prompt(self, preparation: PreparedJobs, request: Request, prompt: Prompt, tokens_before: int = 0) -> Job:
        """Adds a prompt with the options of `request`, which the preparation was made for. Gives its own job."""
        shared, grammar = preparation.shared, ""
        pooling = shared.HasField("pooling")
        room = self._room(request, prompt, self._checkpoint.max_model_len, pooling=pooling)
        if pooling and request.scoring.queries:
            preparation.add(self._scorer.pair_job(request, prompt, len(preparation.own), room, tokens_before), grammar)
            return preparation.own[-1]
        reading = self._read(request, prompt, room)
        job = reading.job
        if not job.token_ids or (prompt.HasField("text") and not prompt.text):
            raise InvalidRequest(f"`{room.param}` cannot be empty.", param=room.param)
        tokens = len(job.token_ids)
        check_output(shared, tokens, tokens_before + tokens, self._checkpoint.config.hidden_size)
        if not pooling:
            grammar = self._shape_reply(preparation, request, prompt, reading, room)
            hashed = Job(token_ids=job.token_ids, media=job.media, cache_salt=shared.cache_salt, adapter=shared.adapter)
            job.block_hashes.extend(block_hashes(hashed, self._settings.block_size))
        preparation.add(job, grammar)
        preparation.pixels.update(reading.pixels)
        return preparation.own[-1]

    def tokenize(self, request: Request) -> TokenizeResponse:
        context = self._checkpoint.max_model_len
        response = TokenizeResponse(max_model_len=context)
        check_reasoning(request.reasoning)
        left = max(2 * context, MIN_TOKENIZE_LIMIT)
        for prompt in _prompts(request, pooling=False):
            room = self._room(request, prompt, left, pooling=False)
            token_ids = self._read(request, prompt, room).job.token_ids
            response.prompts.add(ids=token_ids, tokens=map(self._tokenizer.spelling, token_ids))
            left -= len(token_ids)
        return response

    def detokenize(self, request: DetokenizeRequest) -> DetokenizeResponse:
        if len(request.tokens) > (limit := max(2 * self._checkpoint.max_model_len, MIN_TOKENIZE_LIMIT)):
            raise InvalidRequest(f"tokens may hold at most {limit} ids.", param="tokens")
        options.check_token_ids("tokens", request.tokens, self._tokenizer.vocab_size)
        return DetokenizeResponse(text=self._tokenizer.decode(request.tokens))

    def tokenizer_info(self) -> TokenizerInfo:
        return TokenizerInfo(
            tokenizer_class=self._tokenizer_class,
            chat_template=self._chats.template_source,
            vocab_size=self._tokenizer.vocab_size,
            special_tokens=self._tokenizer.named_tokens,
            max_model_len=self._checkpoint.max_model_len,
        )

    def _pooling_job(self, request: Request) -> Job:
        if self._checkpoint.classifier or request.HasField("scoring"):
            return self._scorer.shared_job(request)
        return Job(pooling=options.checked_pooling(request.pooling, self._checkpoint))

    def _generating_job(self, request: Request) -> Job:
        """What the jobs of all of the request's prompts have in common."""
        if not self._checkpoint.config.generates:
            raise wrong_kind(self._settings.model_names[0], self._checkpoint, "generate text")
        vocab_size, reasoning = self._tokenizer.vocab_size, request.reasoning
        check_reasoning(reasoning)
        limited = reasoning.HasField("response_max_tokens") and reasoning.response_max_tokens >= 0
        job = Job(
            sampling=options.checked_sampling(request.sampling, self._defaults.generation, vocab_size),
            reporting=options.checked_reporting(request.reporting, min(self._settings.max_logprobs, vocab_size)),
            end_token_ids=self._tokenizer.end_ids,
            banned=options.banned_runs(request.sampling, self._tokenizer),
            response_max_tokens=reasoning.response_max_tokens if limited else None,
        )
        job.sampling.ClearField("min_tokens")  # a prompt may make it 0, which a merge cannot
        return job

    def _room(self, request: Request, prompt: Prompt, limit: int, *, pooling: bool) -> TokenRoom:
        context = self._checkpoint.max_model_len
        param = "messages" if prompt.HasField("chat") else "input" if pooling else "prompt"
        if not request.HasField("truncate_prompt_tokens"):
            return TokenRoom(limit, param, context)
        # A reply follows from a prompt's end, while an embedding is of its beginning.
        generating = not pooling and self._checkpoint.config.generates
        keep = request.truncate_prompt_tokens
        if keep == -1:
            reply = request.sampling.max_tokens if request.sampling.HasField("max_tokens") else 1
            keep = max(context - reply, 1) if generating else context
        elif not 1 <= keep <= context:
            raise InvalidRequest(
                f"truncate_prompt_tokens must be -1, or from 1 to {context}.", param="truncate_prompt_tokens"
            )
        return TokenRoom(keep, param, context, truncate=True, keep_end=generating)

    def _read(self, request: Request, prompt: Prompt, room: TokenRoom) -> _ReadPrompt:
        if prompt.HasField("chat"):
            reading = self._read_chat(request, prompt.chat, room)
        elif prompt.HasField("tokens"):
            reading = _ReadPrompt(Job(token_ids=room.fit(prompt.tokens.ids)))
        else:
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            text = prompt.text.lower() if self._checkpoint.lowercase else prompt.text
            token_ids, cut = self._encoder.encode(text, room, special=special)
            reading = _ReadPrompt(Job(token_ids=token_ids), None if cut else prompt.text)
        # A tokenizer, too, may have more tokens than its model.
        advice = FOREIGN_IDS if room.param == "input" and prompt.HasField("tokens") else ""
        options.check_token_ids(room.param, reading.job.token_ids, self._tokenizer.vocab_size, advice)
        return reading

    def _read_chat(self, request: Request, chat: Chat, room: TokenRoom) -> _ReadPrompt:
        media = media_parts(chat)
        if media and self._media is None:
            raise InvalidRequest("This model reads text only: messages cannot hold images or video.", param="messages")
        rendered = self._chats.render(self._defaults.chat(chat), request.reasoning)
        self._encoder.refuse_if_far_too_long(rendered.text, room)
        text, literal = (rendered.text, frozenset()) if self._settings.allow_special_tokens else rendered.guarded()
        token_ids, cut = self._encoder.encode(text, room, special=request.add_special_tokens, literal=literal)
        reading = _ReadPrompt(Job(token_ids=token_ids), None if cut else text, rendered)
        if media:
            self._add_media(reading, media, room, cut=cut)
        return reading

    def _add_media(self, reading: _ReadPrompt, media: Sequence[Content], room: TokenRoom, *, cut: bool) -> None:
        assert self._media is not None
        if not cut:
            expanded = self._media.expand(list(reading.job.token_ids), media)
            if len(expanded.token_ids) <= room.limit:
                reading.job = Job(
                    token_ids=expanded.token_ids, media=expanded.media, rotary_positions=expanded.rotary_positions
                )
                reading.pixels = expanded.pixels
                return
            if not room.truncate:
                raise room.exceeded(f"{len(expanded.token_ids)} tokens, images included")
        raise InvalidRequest("A prompt with images or video cannot be truncated.", param="truncate_prompt_tokens")

    def _shape_reply(
        self, preparation: PreparedJobs, request: Request, prompt: Prompt, reading: _ReadPrompt, room: TokenRoom
    ) -> str:
        """Sets what depends on both the prompt and the options: length, reasoning and tools. Gives the grammar."""
        shared, job = preparation.shared, reading.job
        job.sampling.min_tokens = request.sampling.min_tokens
        if shared.sampling.HasField("max_tokens"):
            job.sampling.max_tokens = shared.sampling.max_tokens
        _limit_length(job, room, fit=request.sampling.fit_max_tokens)
        self._defaults.cap(job.sampling)
        if shared.reporting.echo:
            job.prompt_text = self._tokenizer.decode(job.token_ids) if reading.text is None else reading.text
        return self._replies.shape(job, preparation, request, prompt, reading.chat)


def _prompts(request: Request, *, pooling: bool) -> Sequence[Prompt]:
    if not request.prompts or any(prompt.WhichOneof("kind") is None for prompt in request.prompts):
        param = "input" if pooling else "prompt"
        raise InvalidRequest(f"`{param}` cannot be empty.", param=param)
    return request.prompts


def _limit_length(job: Job, room: TokenRoom, *, fit: bool) -> None:
    sampling, length = job.sampling, len(job.token_ids)
    if fit and length + sampling.max_tokens > room.context:
        sampling.ClearField("max_tokens")
    if not sampling.HasField("max_tokens"):
        if length == room.context:
            raise room.exceeded(f"{length} tokens, which leaves none for the reply")
        sampling.max_tokens = room.context - length
    if length + sampling.max_tokens > room.context:
        raise ContextLengthExceeded(
            f"This model's maximum context length is {room.context} tokens. However, you requested "
            f"{length + sampling.max_tokens} tokens ({length} in the {room.param}, {sampling.max_tokens} in the "
            f"completion). Please reduce the length of the {room.param} or completion.",
            param=room.param,
        )
    if sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequest(
            f"min_tokens is {sampling.min_tokens}, but the reply may have only {sampling.max_tokens} tokens.",
            param="min_tokens",
        )
