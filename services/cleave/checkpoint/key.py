"""A checkpoint's key: equal for copies on any host, and different when weights, tokenizer or configs are."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from cleave.checkpoint.config import ModelConfig
from cleave.checkpoint.files import folder_sizes, read_json_value
from cleave.checkpoint.progress import Advance, show_progress
from cleave.checkpoint.selection import small_files, tokenizer_file
from cleave.checkpoint.shards import INDEX
from cleave.errors import StartupError

_PIECE_BYTES = 1 << 20
_REMEMBER_FROM_BYTES = 32 << 20
_DIGEST_LENGTH = 32


def model_key(folder: Path, config: ModelConfig, weights: str) -> str:
    """`weights` is a hub commit, or `weights_digest`."""
    names = folder_sizes(folder)
    tokenizer = tokenizer_file(names)
    others = [name for name in small_files(names, config, templates=False) if name.endswith(".json")]
    options = {name: read_json_value(folder / name) for name in others if name not in (tokenizer, INDEX)}
    options["config.json"] = config.raw  # with its overrides
    facts = [weights, tokenizer and _digest(folder / tokenizer), options]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def weights_digest(shards: Sequence[Path], cache_folder: Path, *, bar: bool) -> str:
    """Covers every byte, since a fine-tune may change a single row. A host reads each version of a large file once."""
    return "".join(_remembered_digest(path, cache_folder / "digests", bar) for path in shards)


def _remembered_digest(path: Path, notes: Path, bar: bool) -> str:
    stat = path.stat()
    if stat.st_size < _REMEMBER_FROM_BYTES:
        return _digest(path)
    # Unlike the modification time, the change time cannot be set back by `cp -p` or `rsync`.
    version = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = notes / xxhash.xxh3_128_hexdigest(repr(version).encode())
    with suppress(OSError):
        if len(digest := note.read_text()) == _DIGEST_LENGTH:
            return digest
    with show_progress(f"Checksumming {path.name}", stat.st_size, bar=bar) as advance:
        digest = _digest(path, advance)
    with suppress(OSError):  # on a full or read-only disk, the next start just reads the file again
        notes.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _digest(path: Path, advance: Advance = lambda size: None) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                digest.update(piece)
                advance(len(piece))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()
