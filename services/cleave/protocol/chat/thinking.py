"""A chat's `thinking` and `reasoning` objects, as the clients of DeepSeek, GLM, LiteLLM and OpenRouter send them."""

from typing import Annotated

from pydantic import BeforeValidator

from cleave.protocol.bodies.base import Body, Bool, Int32
from cleave.v1.inference_pb2 import Reasoning

_SWITCHES: dict[str | None, bool] = {"enabled": True, "disabled": False}


class ThinkingOptions(Body):
    type: str | None = None
    enabled: Bool | None = None
    effort: str | None = None
    budget_tokens: Int32 | None = None
    max_tokens: Int32 | None = None

    def fill(self, reasoning: Reasoning) -> None:
        """A switch or an effort that the body has in a field of its own stays. Of two budgets the lower holds."""
        switch = _SWITCHES.get(self.type, self.enabled)
        if switch is not None and not reasoning.HasField("enable_thinking"):
            reasoning.enable_thinking = switch
        reasoning.reasoning_effort = reasoning.reasoning_effort or self.effort or ""
        given = reasoning.thinking_budget if reasoning.HasField("thinking_budget") else None
        if budgets := [each for each in (given, self.budget_tokens, self.max_tokens) if each is not None and each >= 0]:
            reasoning.thinking_budget = min(budgets)


def _as_object(value: object) -> object:
    return {"enabled": value} if isinstance(value, bool) else value if isinstance(value, dict) else None


ThinkingField = Annotated[ThinkingOptions | None, BeforeValidator(_as_object)]
