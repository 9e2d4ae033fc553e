"""Names a version of Cleave's own code, for fingerprints and for what is cached on disk."""

from collections.abc import Collection
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parents[1]


def source_digest(*patterns: str, without: Collection[str] = ()) -> str:
    """Of the package's files that match a pattern and are in none of the top folders `without`."""
    digest = xxhash.xxh3_64()
    for name in sorted(path.relative_to(PACKAGE) for pattern in patterns for path in PACKAGE.glob(pattern)):
        if name.parts[0] not in without and not name.name.startswith("."):  # an editor's leavings
            digest.update(f"{name} {xxhash.xxh3_128_hexdigest((PACKAGE / name).read_bytes())}\n".encode())
    return digest.hexdigest()
