"""What a proposer does. A draft token only adds a row to a step, so the reply is the same with or without."""

from abc import ABC, abstractmethod

from cleave.engine.sequence import Sequence


class Proposer(ABC):
    @abstractmethod
    def propose(self, limits: dict[Sequence, int], budget: int) -> dict[Sequence, list[int]]:
        """For each, up to its limit of tokens to follow its newest, which may be a placeholder. `budget` in all."""
