"""A logits processor that takes its worker down, as a request that meets a bug would."""

import os

import cleave


class Poison(cleave.LogitsProcessor):
    def apply(self, logits):
        if self.args.get("poison"):
            os._exit(70)
