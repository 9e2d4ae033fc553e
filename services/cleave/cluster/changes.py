"""A gateway's changes to its account in Redis, as the lines that lua/operations.lua reads."""

from cleave.cluster.ticket import Ticket
from cleave.kv.index import probes

NOBODY = "-"


def word(text: str) -> str:
    return "_".join(text.split()) or NOBODY


def fleet_name(role: str, model_key: str, secret_tag: str) -> str:
    return f"{role}:{word(model_key)}/{secret_tag}"


class Changes:
    def __init__(self, secret_tag: str) -> None:
        self._secret_tag = secret_tag
        self._lines: list[str] = []

    def take(self) -> str:
        lines, self._lines = self._lines, []
        return "\n".join(lines)

    def serve(self, ticket: Ticket, tokens: int) -> None:
        self._write("serve", self._fleet(ticket), ticket.claim.caller, tokens)

    def keep(self, ticket: Ticket) -> None:
        self._write("keep", ticket.name, ticket.slots)

    def hold(self, ticket: Ticket) -> None:
        postprocessor = ticket.placement.postprocessor
        members = ticket.placement.worker.peer.id, postprocessor.peer.id if postprocessor else NOBODY
        self._write("hold", *self._owner(ticket), ticket.slots, *members)

    def ask(self, ticket: Ticket) -> None:
        claim, need = ticket.claim, ticket.need
        state = "begun" if claim.begun else "new" if claim.queued_since is None else "waits"
        wants = need.slots, int(need.more), need.workers, word(need.fingerprint), need.tokens, need.length
        self._write("ask", *self._owner(ticket), state, *wants, word(probes(need.block_hashes)))

    def _fleet(self, ticket: Ticket) -> str:
        return fleet_name(ticket.need.role, ticket.need.model_key, self._secret_tag)

    def _owner(self, ticket: Ticket) -> tuple[object, ...]:
        return ticket.name, self._fleet(ticket), ticket.claim.caller, ticket.claim.priority

    def _write(self, *words: object) -> None:
        self._lines.append(" ".join(map(str, words)))
