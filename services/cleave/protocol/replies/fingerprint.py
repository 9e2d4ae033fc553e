"""A reply's `system_fingerprint`."""

from functools import lru_cache

import xxhash


@lru_cache
def system_fingerprint(worker: str, preprocessor: str, adapter: bytes) -> str:
    """From the fingerprints of those that made the reply, and the digest of its adapter, if any."""
    return f"fp_{xxhash.xxh3_64_hexdigest((worker + preprocessor).encode() + adapter)}"
