"""A request's jobs, with what they have in common kept once."""

from collections import Counter
from collections.abc import Callable, Hashable

from cleave.errors import InvalidRequest, RequestTooLarge
from cleave.v1.inference_pb2 import Pooling
from cleave.v1.job_pb2 import Job
from cleave.v1.preprocessor_pb2 import Pixels, Prepared

MAX_PROMPT_LOGPROBS = 1 << 20
MAX_REQUEST_LOGPROBS = 1 << 23
MAX_POOLED_VALUES = 1 << 24
# Of the grammars that a request's prompts do not share. They differ where tools do, or the state of the reasoning.
MAX_GRAMMARS_LENGTH = 128 << 20


class PreparedJobs:
    def __init__(self, shared: Job) -> None:
        self.shared = shared
        self.pixels: dict[bytes, Pixels] = {}  # by digest
        self._prepared = Prepared(shared=shared)
        # For each prompt, what is merged into `shared` to make its job: all but its grammar.
        self.own = self._prepared.jobs
        self._grammars: list[str] = []
        self._built: dict[Hashable, str] = {}
        self._built_length = 0

    def add(self, own: Job, grammar: str) -> None:
        self.own.append(own)
        self._grammars.append(grammar)

    def grammar(self, key: Hashable, build: Callable[[], str]) -> str:
        """Builds one for each key."""
        if key not in self._built:
            self._built[key] = build()
            self._built_length += len(self._built[key])
            _check_grammars(self._built_length)
        return self._built[key]

    def job(self, index: int) -> Job:
        job = Job(grammar=self._grammars[index])
        job.MergeFrom(self.shared)
        job.MergeFrom(self.own[index])
        return job

    def to_message(self) -> Prepared:
        """Once every prompt has been added."""
        # A merge cannot take a grammar away, so one is shared only when every prompt has some.
        common = Counter(self._grammars).most_common(1)[0][0] if all(self._grammars) else ""
        _check_grammars(sum(len(grammar) for grammar in self._grammars if grammar != common))
        self._prepared.shared.grammar = common
        for own, grammar in zip(self.own, self._grammars, strict=True):
            if grammar != common:
                own.grammar = grammar
        return self._prepared


def check_output(shared: Job, tokens: int, all_tokens: int, hidden_size: int) -> None:
    """Bounds what a reply says of a prompt of `tokens`, and of all the request's prompts so far."""
    if shared.pooling.method == Pooling.ALL:
        width = shared.pooling.dimensions or hidden_size
        if all_tokens * width > MAX_POOLED_VALUES:
            raise InvalidRequest(
                f"`input` is over the limit of {MAX_POOLED_VALUES} values for a vector per token, which is "
                f"{MAX_POOLED_VALUES // width} tokens of {width} dimensions. Send fewer, or lower `dimensions`.",
                param="input",
            )
    if shared.reporting.HasField("prompt_logprobs"):
        each = shared.reporting.prompt_logprobs + 1
        for count, most, where in (
            (tokens, MAX_PROMPT_LOGPROBS, "one prompt"),
            (all_tokens, MAX_REQUEST_LOGPROBS, "all the prompts"),
        ):
            if count * each > most:
                raise InvalidRequest(
                    f"`prompt_logprobs` is over the limit of {most} logprobs for {where}, which is {most // each} "
                    f"tokens with {each - 1} alternatives. Send fewer tokens, or ask for fewer alternatives.",
                    param="prompt_logprobs",
                )


def _check_grammars(length: int) -> None:
    if length > MAX_GRAMMARS_LENGTH:
        raise RequestTooLarge(
            f"The prompts need differing grammars, which are over the limit of {MAX_GRAMMARS_LENGTH} characters in "
            "all. Send fewer prompts.",
            param="prompt",
        )
