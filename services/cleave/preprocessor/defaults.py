"""What the operator's flags put under a request's own fields."""

import json
from dataclasses import replace
from typing import Any

from cleave.checkpoint.generation import GenerationDefaults
from cleave.migration.objects import GenerationOverrides, read_setting
from cleave.preprocessor.documents import read_object
from cleave.settings import Settings
from cleave.v1.inference_pb2 import Chat, Sampling

_PUBLISHED = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}


class RequestDefaults:
    def __init__(self, settings: Settings, published: GenerationDefaults) -> None:
        overrides = read_setting(GenerationOverrides, settings.override_generation_config)
        unset: dict[str, Any] = dict.fromkeys(_PUBLISHED if settings.generation_config == "vllm" else ())
        self.generation = replace(published, **unset | overrides.model_dump(include=_PUBLISHED, exclude_none=True))
        self._most_tokens = overrides.max_new_tokens
        self._variables = json.loads(settings.default_chat_template_kwargs or "{}")
        self.facts = self.generation, self._most_tokens, self._variables, settings.mm_processor_kwargs

    def cap(self, sampling: Sampling) -> None:
        if self._most_tokens is not None:
            sampling.max_tokens = min(sampling.max_tokens, self._most_tokens)
            sampling.min_tokens = min(sampling.min_tokens, self._most_tokens)

    def chat(self, given: Chat) -> Chat:
        if not self._variables:
            return given
        merged = Chat()
        merged.CopyFrom(given)
        own = read_object(given.chat_template_kwargs, "chat_template_kwargs")
        merged.chat_template_kwargs = json.dumps(self._variables | own)
        return merged
