"""A logits processor that holds a reply at a known token, so that a test can kill processes in the middle of it."""

import os

from cleave import LogitsProcessor
from tests.cluster.launch import until

HELD_AT = 20


class Gate(LogitsProcessor):
    """After HELD_AT tokens, waits while the file args["gate"] exists."""

    def __init__(self, args, prompt_token_ids):
        self.path, self.tokens = args.get("gate", ""), 0

    def apply(self, logits):
        if self.tokens == HELD_AT:
            until(lambda: not os.path.exists(self.path))

    def observe(self, token_id):
        self.tokens += 1
