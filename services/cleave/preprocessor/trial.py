"""Tries a large grammar in a process of its own first.

llguidance recurses along references, so a long chain of them overflows the stack and would take a service down, and
its GBNF converter takes quadratic time. A trial has a fraction of a service's stack, and a deadline.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

# A shorter grammar has no room for a chain that is long enough to matter.
SAFE_CHARACTERS = 4096
CPU_SECONDS = 5
_STACK_BYTES = 1 << 20
_PROCESSES = threading.Semaphore(4)


class GrammarFault(Exception):
    """The message says what is wrong with the grammar."""


def to_lark(source: str) -> str:
    """From Lark or GBNF."""
    outcome = _convert(source) if len(source) <= SAFE_CHARACTERS else _in_a_process({"source": source})
    if "fault" in outcome:
        raise GrammarFault(outcome["fault"])
    return outcome["lark"]


def try_out(grammar: str, vocab_size: int, special_tokens: Mapping[int, str]) -> None:
    """Returns if compiling the grammar is safe, whether or not that succeeds."""
    if len(grammar) > SAFE_CHARACTERS:
        _in_a_process({"grammar": grammar, "vocab_size": vocab_size, "special": list(special_tokens.items())})


def _in_a_process(task: dict[str, Any]) -> dict[str, str]:
    # Run by path, so that it starts without importing the package.
    with _PROCESSES:
        done = subprocess.run([sys.executable, "-P", __file__], input=json.dumps(task).encode(), capture_output=True)
    if done.returncode < 0:
        raise GrammarFault(f"its references run too deep, or it takes over {CPU_SECONDS} seconds to compile")
    done.check_returncode()
    outcome: dict[str, str] = json.loads(done.stdout)
    return outcome


def _convert(source: str) -> dict[str, str]:
    try:
        return {"lark": any_to_lark(source)}
    except Exception as error:  # the converter raises the bare class
        return {"fault": f"it is neither Lark, with a start rule, nor GBNF: {error}"}


class _Bytes:
    """A vocabulary with the model's special tokens at their ids, and a token for each byte after the model's."""

    bos_token_id = None

    def __init__(self, vocab_size: int, special: dict[int, str]) -> None:
        self._first_byte = vocab_size
        self.tokens = [special.get(token, "").encode() for token in range(vocab_size)]
        self.tokens += [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*(token for token in special if token < vocab_size), self.eos_token_id]

    def __call__(self, data: bytes) -> list[int]:
        return [self._first_byte + byte for byte in data]


def _perform(task: dict[str, Any]) -> dict[str, str]:
    if "source" in task:
        return _convert(task["source"])
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(task["vocab_size"], dict(task["special"]))), slices=[])
    LLMatcher(tokenizer, task["grammar"], log_level=0).compute_bitmask()
    return {}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_perform, json.load(sys.stdin)).result(), sys.stdout)
