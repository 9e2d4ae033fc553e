"""Fields that FastDeploy's clients send inside others."""

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import JsonObject

# OpenAI's own `metadata` holds only strings, which none of these is.
_IN_METADATA = {"enable_thinking", "reasoning_max_tokens", "min_tokens", "top_k", "min_p", "repetition_penalty"}
_IN_METADATA |= {"stop_token_ids", "bad_words", "bad_words_token_ids"}
_THINKING_MODES = {"open": True, "true": True, "close": False, "false": False, "auto": None}


def with_fastdeploy_fields(body: JsonObject) -> JsonObject:
    """Moves them to the top of the body, unless it has them there."""
    metadata, variables = _object(body, "metadata"), _object(body, "chat_template_kwargs")
    found = {name: metadata.get(name) for name in _IN_METADATA}
    if isinstance(switch := found["enable_thinking"], str):
        found["enable_thinking"] = _THINKING_MODES.get(switch.lower())
    for holder in (body, variables):
        if (mode := _object(holder, "options").get("thinking_mode")) is not None:
            if (word := str(mode).lower()) in _THINKING_MODES:
                found["enable_thinking"] = _THINKING_MODES[word]
            elif holder is body:  # a template may know other modes
                param = "options.thinking_mode"
                raise InvalidRequest(f"`{param}` must be open, close or auto.", param=param)
    if variables.get("enable_thinking") is not None:
        del found["enable_thinking"]
    return body | {
        name: value for name, value in found.items() if body.get(name) is None and not isinstance(value, str | None)
    }


def _object(holder: JsonObject, name: str) -> JsonObject:
    return value if isinstance(value := holder.get(name), dict) else {}
