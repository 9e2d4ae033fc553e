"""Output grammars: compiling them in the background, and holding a choice's answer to one."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from cleave.errors import InvalidRequest
from cleave.ops.sampling import Mask, Rules
from cleave.reasoning.tracker import ReasoningTracker
from cleave.v1.plan_pb2 import Plan

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64


@dataclass(frozen=True)
class MarkerTokens:
    """Entry k of each is for the moment when k bytes of the marker stand."""

    # Tokens that carry the opening marker on.
    opening: list[list[int]]
    # Tokens that complete the closing marker and run on into the answer, where no grammar has checked them.
    overrunning: list[list[int]]

    @classmethod
    def find(cls, opening: bytes, closing: bytes, token_bytes: Sequence[bytes]) -> "MarkerTokens":
        near = [
            (token_id, token)
            for token_id, token in enumerate(token_bytes)
            if token and (token in opening or opening[-1] in token or closing[-1] in token)
        ]
        carrying = [
            [token_id for token_id, token in near if opening[k:].startswith(token) or token.startswith(opening[k:])]
            for k in range(len(opening))
        ]
        # A model that has one token for the marker never spells it out.
        carrying[0] = [token_id for token_id, token in near if token == opening] or carrying[0]
        # Newlines that touch a marker are no part of the answer.
        overrunning = [
            [token_id for token_id, token in near if (closing[:k] + token).partition(closing)[2].strip(b"\n")]
            for k in range(len(closing))
        ]
        return cls(carrying, overrunning)


class GrammarCompiler:
    """Compiles each grammar once, on threads of its own; llguidance lets go of the GIL while it works."""

    def __init__(self, tokenizer: "Tokenizer", on_ready: Callable[[], None]) -> None:
        self._token_bytes = tokenizer.token_bytes
        # Built now, because building it holds the GIL for long enough to stall every stream.
        self._tokenizer = tokenizer.grammar_tokenizer()
        self._on_ready = on_ready
        # Callers have threads and entries of their own, so that none waits for another's grammars or can time them.
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(4, "grammar"))
        self._compiled: OrderedDict[tuple[str, str], Future[LLMatcher]] = OrderedDict()
        self._markers: dict[tuple[bytes, bytes], MarkerTokens] = {}

    def compile(self, caller: str, grammar: str) -> Future[LLMatcher]:
        """A matcher at the grammar's start, shared by all of the caller's choices: copy it."""
        if (key := (caller, grammar)) not in self._compiled:
            self._compiled[key] = self._threads[caller].submit(self._compile, grammar)
            self._compiled[key].add_done_callback(lambda _: self._on_ready())
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]

    def marker_tokens(self, plan: Plan) -> MarkerTokens:
        markers = (plan.open_marker, plan.close_marker)
        if markers not in self._markers:
            self._markers[markers] = MarkerTokens.find(*markers, self._token_bytes)
        return self._markers[markers]

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask builds lexer states that every copy then has
        return matcher


class AnswerGrammar:
    """Holds an answer to its grammar. The end tokens are allowed exactly when the answer is whole."""

    def __init__(self, start: LLMatcher, end_ids: Sequence[int]) -> None:
        self._start = start
        self._end_ids = list(end_ids)
        self._matcher = start.deep_copy()

    def describe(self, rules: Rules) -> None:
        rules.allowed = self._mask()

    def observe(self, token_id: int) -> None:
        if token_id not in self._end_ids:
            self._matcher.consume_token(token_id)

    def _mask(self) -> Mask:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise InvalidRequest(
                f"The output format cannot be followed: {self._matcher.get_error()}", param="response_format"
            )
        _set_bits(mask, self._end_ids, self._matcher.is_accepting())
        return np.frombuffer(mask, np.uint8)


class AnswerAfterReasoning(AnswerGrammar):
    """The same, but reasoning is free, and may come first where the model opens it itself.

    It must observe a token after the tracker has been fed it.
    """

    def __init__(
        self,
        start: LLMatcher,
        end_ids: Sequence[int],
        tracker: ReasoningTracker,
        marker_tokens: MarkerTokens,
        vocab_size: int,
    ) -> None:
        super().__init__(start, end_ids)
        self._tracker = tracker
        self._marker_tokens = marker_tokens
        self._mask_bytes = -(-vocab_size // 8)
        self._was_thinking = tracker.thinking
        self._only_a_marker = False  # the tokens so far begin the opening marker, and no answer

    def describe(self, rules: Rules) -> None:
        tracker = self._tracker
        if tracker.thinking:
            rules.ban(self._marker_tokens.overrunning[tracker.closing_bytes])
        elif tracker.may_open_first:
            rules.allowed = np.zeros(self._mask_bytes, np.uint8) if self._only_a_marker else self._mask()
            _set_bits(rules.allowed.data, self._marker_tokens.opening[len(tracker.held)], True)
        else:
            super().describe(rules)

    def observe(self, token_id: int) -> None:
        tracker = self._tracker
        if tracker.thinking and not self._was_thinking:
            self._matcher = self._start.deep_copy()
        elif tracker.may_open_first:
            self._only_a_marker = self._only_a_marker or not self._matcher.try_consume_tokens([token_id])
        elif not self._was_thinking:
            super().observe(token_id)
        self._was_thinking = tracker.thinking


def _set_bits(mask: bytearray | memoryview, token_ids: Sequence[int], allowed: bool) -> None:
    for token_id in token_ids:
        byte, bit = divmod(token_id, 8)
        mask[byte] = mask[byte] & ~(1 << bit) | allowed << bit
