"""The JSON of each reply. These types check the code that builds replies, and they make the OpenAPI document."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

FinishName = Literal["stop", "length", "tool_calls"]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetail


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


# Per prompt token, by token id. The first token has none.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


class ReplyPart(TypedDict):
    type: Literal["text", "image"]
    text: NotRequired[str]
    url: NotRequired[str]
    # In a stream: the part's place in the reply. Pieces of one text share it.
    index: NotRequired[int]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ReplyToolCall(TypedDict):
    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None
    tool_calls: list[ReplyToolCall]
    multimodal_content: list[ReplyPart]
    prompt_token_ids: list[int]
    completion_token_ids: list[int]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishName | None
    stop_reason: str | int | None


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChatChoice]
    usage: TokenUsage
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatChunkChoice(TypedDict):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishName | None
    stop_reason: NotRequired[str | int | None]
    prompt_logprobs: NotRequired[PromptLogprobs]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishName | None
    stop_reason: NotRequired[str | int | None]
    reasoning_content: NotRequired[str]
    multimodal_content: NotRequired[list[ReplyPart]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]
    completion_token_ids: NotRequired[list[int]]


class TextCompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[TextChoice]
    usage: TokenUsage


ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(TypedDict):
    type: Literal["function_call"]
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall


class InputDetails(PromptDetails):
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: CompletionDetails
    total_tokens: int


class ResponseFailure(TypedDict):
    code: Literal["server_error", "rate_limit_exceeded"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    previous_response_id: None
    reasoning: dict[str, Any]
    store: Literal[False]
    temperature: float | None
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_p: float | None
    truncation: Literal["disabled"]


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingItem(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[EmbeddingItem]
    usage: PoolingUsage


class PoolingItem(TypedDict):
    object: Literal["pooling"]
    index: int
    data: list[float] | list[list[float]] | str


class PoolingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[PoolingItem]
    usage: PoolingUsage


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


# `tokenizer_class`, `chat_template`, `vocab_size`, `model_max_length`, and each special token by its role.
TokenizerFacts = dict[str, str | int | None]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ClusterMember(TypedDict):
    id: str
    role: str
    host: str
    pid: int
    state: Literal["ready", "draining", "limited", "unusable"]
    # Why it is limited or unusable.
    problem: NotRequired[str]
    started: int
    requests: int
    fingerprint: NotRequired[str]
    slots: NotRequired[int]
    queued_tokens: NotRequired[int]
    preemptions: NotRequired[int]
    blocks_held: NotRequired[int]
    blocks_cached: NotRequired[int]
    blocks_total: NotRequired[int]
    blocks_sent: NotRequired[int]
    blocks_received: NotRequired[int]


class ClusterView(TypedDict):
    members: list[ClusterMember]


class Health(TypedDict):
    status: Literal["ok"]
