"""Triton's cache of compiled kernels, with the checksums that it lacks."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from triton import knobs
from triton.runtime.cache import FileCacheManager

from cleave.ops.cache import writing_to

_CHECKSUM = "checksum"


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """One kernel's folder. A group is all the files of one compilation; a damaged one counts as missing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with writing_to(Path(knobs.cache.dir)):
            super().__init__(*arguments, **options)

    def get_group(self, filename: str) -> dict[str, str] | None:
        with suppress(OSError, ValueError, AttributeError, TypeError):  # as a damaged list of the files raises them
            group: dict[str, str] | None = super().get_group(filename)
            if group and Path(self.cache_dir, _CHECKSUM).read_bytes() == self._checksum(group):
                return group
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        self.put(self._checksum(group), _CHECKSUM)
        return super().put_group(filename, group)

    def put(self, *arguments: Any, **options: Any) -> Any:
        with writing_to(Path(knobs.cache.dir)):
            return super().put(*arguments, **options)

    def _checksum(self, group: dict[str, str]) -> bytes:
        files = [(name, xxhash.xxh3_128_hexdigest(Path(path).read_bytes())) for name, path in sorted(group.items())]
        return xxhash.xxh3_128_digest(repr((self.key, files)).encode())
