"""A reply's `system_fingerprint`."""

from functools import lru_cache

import xxhash


@lru_cache
def system_fingerprint(worker: str, preprocessor: str) -> str:
    """From the fingerprints of those that made the reply."""
    return f"fp_{xxhash.xxh3_64_hexdigest((worker + preprocessor).encode())}"
