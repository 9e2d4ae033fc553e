"""Names each whole block of a sequence by all that its KV depends on."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from struct import pack

from cleave.v1.job_pb2 import Job

_DIGEST_BYTES = 16


class HashChain:
    """A job's block hashes, which grow with its tokens. Each covers the salt, the adapter and all before it."""

    def __init__(self, job: Job, block_size: int) -> None:
        self.hashes: list[bytes] = []
        self._block_size = block_size
        self._last = blake2b(job.cache_salt.encode(), digest_size=_DIGEST_BYTES, person=b"salt").digest()
        if job.adapter.digest:
            self._last = blake2b(self._last + job.adapter.digest, digest_size=_DIGEST_BYTES, person=b"adapter").digest()
        # Every image has the same placeholder tokens, so a block also hashes the images that it holds a part of.
        self._images: defaultdict[int, bytes] = defaultdict(bytes)
        for media in job.media:
            for block in {row // block_size for row in media.rows}:
                self._images[block] += pack("<ii", media.rows[0], len(media.digest)) + media.digest

    def extend(self, token_ids: Sequence[int]) -> None:
        """Hashes the blocks that `token_ids`, the whole sequence so far, has newly filled."""
        size = self._block_size
        for block in range(len(self.hashes), len(token_ids) // size):
            tokens = pack(f"<{size}i", *token_ids[block * size : (block + 1) * size])
            content = self._last + tokens + self._images.get(block, b"")
            self._last = blake2b(content, digest_size=_DIGEST_BYTES).digest()
            self.hashes.append(self._last)


def block_hashes(job: Job, block_size: int) -> list[bytes]:
    """One hash for each whole block of the prompt."""
    chain = HashChain(job, block_size)
    chain.extend(job.token_ids)
    return chain.hashes
