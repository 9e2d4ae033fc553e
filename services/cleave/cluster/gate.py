"""When a new member may call itself ready, so that a rolling upgrade keeps old pods until the new chain is whole."""

from collections.abc import Iterable

from cleave.settings import WORKERS
from cleave.v1.cluster_pb2 import Member

_NEEDS = {"decode": {"preprocessor", "postprocessor"}, "prefill": {"preprocessor"}}


def may_replace_others(member: Member, members: Iterable[Member]) -> bool:
    """Workers roll first, once their front end is up. An old front end stays for as long as any old worker does."""
    staying = [other for other in members if not other.draining and other.deployment == member.deployment]
    own = [other for other in staying if (other.model_key, other.secret_tag) == (member.model_key, member.secret_tag)]
    if member.role in WORKERS:
        return _NEEDS[member.role] <= {other.role for other in own}
    return 0 < sum(other.role in WORKERS for other in own) == sum(other.role in WORKERS for other in staying)
