"""The bodies of POST /v1/load_lora_adapter and /v1/unload_lora_adapter, as vLLM has them."""

from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from cleave.protocol.bodies.base import Body, Bool


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it should hold no control character")
    return text


_Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256), AfterValidator(_printable)
]
_Path = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096), AfterValidator(_printable)
]


class LoadAdapterBody(Body):
    lora_name: _Name
    lora_path: _Path
    load_inplace: Bool | None = None
    base_model_name: str | None = None


class UnloadAdapterBody(Body):
    lora_name: _Name
