"""What does not differ among choices, built once. Equal jobs arrive as separate copies, so it is found by content."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from google.protobuf.message import Message
from numpy.typing import NDArray

from cleave.ops.sampling import Table
from cleave.v1.job_pb2 import Job

ID_BYTES = 4
_LINGERING = 2  # kept with no user, for choices that come one after another

T = TypeVar("T")
M = TypeVar("M", bound=Message)
# For each size in bytes: the tokens that would complete a banned run, by the bytes of its beginning.
Endings = dict[int, dict[bytes, NDArray[np.intp]]]


def detached(message: M) -> M:
    """A copy. Any part of a message keeps all the memory that the message has had, even for fields since cleared."""
    return message.FromString(message.SerializeToString())


class TokenLists:
    """A request's stop ids, `logit_bias` and `bad_words`, in the forms that each token's rules need."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.end_ids = list(job.end_token_ids)
        self.stop_ids = frozenset(job.sampling.stop_token_ids)
        self.ending_ids = np.array([*self.end_ids, *self.stop_ids], np.intp)
        self.biased, self.bans = bool(job.sampling.logit_bias), bool(job.banned)
        self._bias: Table | None = None
        self._unread: dict[int, list[int]] = {}  # the longer runs, by their last token but one
        self._endings: dict[int, Endings] = {}
        self.longest_run = 0
        alone: list[int] = []
        for index, run in enumerate(job.banned):
            if (length := len(ids := run.ids)) > 1:
                self._unread.setdefault(ids[-2], []).append(index)
                self.longest_run = max(self.longest_run, length)
            else:
                alone += ids
        self.always_banned = np.array(alone, np.intp)

    def bias(self, vocab_size: int) -> Table:
        if self._bias is None:
            table, biases = Table(vocab_size, 0), self._job.sampling.logit_bias
            table.values[np.fromiter(biases, np.intp)] = np.fromiter(biases.values(), np.float32)
            self._bias = table
        return self._bias

    def endings_after(self, token_id: int) -> Endings:
        """Runs are read only when a reply comes near them, as reading all at once would stall every stream."""
        if indexes := self._unread.pop(token_id, None):
            lasts = defaultdict(list)
            for index in indexes:
                ids = np.asarray(self._job.banned[index].ids, np.int32)
                lasts[ids[:-1].tobytes()].append(ids[-1])
            endings = self._endings[token_id] = {}
            for beginning, last in lasts.items():
                endings.setdefault(len(beginning), {})[beginning] = np.array(last, np.intp)
        return self._endings.get(token_id, {})


class SharedJob:
    """One prompt. Its `job` lacks what is in `lists`, which the request's other prompts share."""

    def __init__(self, job: Job, lists: TokenLists) -> None:
        rest = Job()
        rest.CopyFrom(job)
        rest.ClearField("banned")
        for name in ("bad_words", "logit_bias", "stop", "stop_token_ids"):
            rest.sampling.ClearField(name)
        self.job, self.lists = detached(rest), lists
        self.token_ids = tuple(job.token_ids)  # Python's integers take four times the room of a list of them


class SharedJobs:
    """Each lasts for as long as some choice refers to it."""

    def __init__(self) -> None:
        self._jobs: WeakValueDictionary[bytes, SharedJob] = WeakValueDictionary()
        self._lists: WeakValueDictionary[bytes, TokenLists] = WeakValueDictionary()
        self._latest: deque[SharedJob] = deque(maxlen=_LINGERING)
        self._given: Job | None = None  # for the latest: the choices of one start have the same

    def of(self, job: Job) -> SharedJob:
        if job is not self._given:
            self._latest.append(_find(self._jobs, job, self._build))
            self._given = job
        return self._latest[-1]

    def release(self) -> None:
        """Lets go of the last job that was given, and so of the message that it came in."""
        self._given = None

    def _build(self, job: Job) -> SharedJob:
        part = Job()
        part.CopyFrom(job)  # and clear the rest, which is much faster than visiting each entry
        _keep_only(part, "sampling", "end_token_ids", "banned")
        _keep_only(part.sampling, "stop_token_ids", "logit_bias")
        return SharedJob(job, _find(self._lists, part, TokenLists))


def _find(values: WeakValueDictionary[bytes, T], job: Job, build: Callable[[Job], T]) -> T:
    key = xxhash.xxh3_128_digest(job.SerializeToString())
    if (value := values.get(key)) is None:
        value = values[key] = build(job)
    return value


def _keep_only(message: Message, *names: str) -> None:
    for field, _ in message.ListFields():
        if field.name not in names:
            message.ClearField(field.name)
