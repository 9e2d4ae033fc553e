"""One call to a public API, as the dispatcher knows it, and its line in the log."""

import json
import logging
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Self

from cleave.gateway.access import Caller
from cleave.gateway.timeline import Timeline
from cleave.telemetry.traffic import STAGES

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 200  # of a text that the client chose
_UNPRINTABLE = re.compile(r"[^ -~]")
_WORD = re.compile(r"[\w./:,-]+", re.ASCII)
_IN_TEXT = ("caller", "model", "workers", "prompt_tokens", "cached_tokens", "generated_tokens", "resumes")


@dataclass
class Call:
    id: str  # the gateway's own, and never the client's: workers tell requests apart by it
    caller: Caller
    timeline: Timeline | None = None  # once the dispatcher has it
    given_id: str = ""  # the client's X-Request-Id
    identified: bool = False  # until then, `caller` is a stand-in
    outcome: str = ""  # an error's code
    size: int = 0  # of its body, in bytes, as far as is known
    ended: bool = False
    upload_seconds: float = 0.0  # reading the body, and waiting for the memory to do so
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def begin(cls, given_id: str) -> Self:
        printable = _UNPRINTABLE.sub(lambda found: f"%{ord(found[0]):02X}", given_id[:_MOST_CHARACTERS])
        return cls(secrets.token_hex(16), Caller(), given_id=printable[:_MOST_CHARACTERS].strip())

    @property
    def public_id(self) -> str:
        return self.given_id or self.id

    def log(self, method: str, path: str, status: int | str, *, answered: bool) -> None:
        self.ended = True
        if not log.isEnabledFor(logging.INFO):
            return
        facts: dict[str, Any] = self.timeline.facts() if self.timeline else {"model": "", "workers": []}
        stages = dict.fromkeys(STAGES) | facts.get("stages", {})  # in the order that they come in
        facts |= {
            "request_id": self.public_id,
            "call_id": self.id,
            "method": method,
            "path": path[:_MOST_CHARACTERS],
            "status": status,
            "outcome": self.outcome or (facts.get("outcome") or "ok" if answered else "cancelled"),
            "caller": self.caller.name if self.identified else "",
            "seconds": time.monotonic() - self.began,
            "stages": {"upload": self.upload_seconds, **{name: at for name, at in stages.items() if at is not None}},
        }
        named = {"request_id": self.public_id, "call_id": self.given_id and self.id}
        named |= {name: facts.get(name, "") for name in _IN_TEXT} | {"workers": ",".join(facts["workers"])}
        words = [method, _word(facts["path"]), str(status), facts["outcome"]]
        words += (f"{name}={_word(str(value))}" for name, value in named.items() if value)
        words += (f"{name}={seconds:.3f}s" for name, seconds in (facts["stages"] | {"total": facts["seconds"]}).items())
        log.info("%s", " ".join(words), extra=facts)


def _word(text: str) -> str:
    return text if _WORD.fullmatch(text) else json.dumps(text)
