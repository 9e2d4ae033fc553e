"""A logits processor of your own.

To serve it: PYTHONPATH=examples cleave serve --model MODEL --logits-processors logits_processor:NoRepeats
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave import LLM, LogitsProcessor, SamplingParams


class NoRepeats(LogitsProcessor):
    """Lets no token be generated twice, in requests that ask for it."""

    def __init__(self, args: Mapping[str, Any], prompt_token_ids: Sequence[int]) -> None:
        super().__init__(args, prompt_token_ids)
        self.seen: list[int] = []

    def apply(self, logits: NDArray[np.float32]) -> None:
        if self.args.get("no_repeats"):
            logits[self.seen] = -np.inf

    def observe(self, token_id: int) -> None:
        self.seen.append(token_id)


if __name__ == "__main__":
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", logits_processors=["__main__:NoRepeats"]) as llm:
        for wanted in (False, True):
            params = SamplingParams(temperature=0, max_tokens=6, logits_processors_args={"no_repeats": wanted})
            print(repr(llm.generate("One, two, three,", params)[0].outputs[0].text))
