"""Fetches a model's files from the Hugging Face hub. Whatever is already cached is used without a network."""

import errno
import io
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from cleave.checkpoint.files import folder_sizes, read_json
from cleave.checkpoint.progress import Advance, readable, show_progress
from cleave.checkpoint.selection import tokenizer_file
from cleave.checkpoint.shards import INDEX, SINGLE
from cleave.errors import StartupError

_ANSWER_SECONDS = 10.0
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class HubModel:
    """One commit of a hub model. `folder` holds the files that have been fetched, and `sizes` lists them all."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        cache: Path | None = None,
        token: str | None = None,
        first: str = "config.json",
    ) -> None:
        """The file `first` is fetched at once."""
        # FastDeploy's documents use the names that ERNIE has on Baidu's own hub.
        self._repo = "baidu/" + name.partition("/")[2] if name.lower().startswith("paddlepaddle/ernie-") else name
        self._revision, self._token, self._first = revision, token, first
        self._cache = os.path.abspath(os.path.expanduser(cache or huggingface_hub.constants.HF_HUB_CACHE))
        self._cache_setting = "--download-dir" if cache else "HF_HOME"
        self._guessed = False  # `sizes` is only what the cache holds
        with self._explained([first]):
            self.folder, self.sizes = self._cached() or self._listed()

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, names: Sequence[str], *, bar: bool) -> None:
        missing = [name for name in names if not (self.folder / name).exists()]
        if not missing:
            return
        total, free = sum(self.sizes[name] for name in missing), shutil.disk_usage(self.folder).free
        if total > free:
            raise StartupError(
                f"{self._repo} needs {readable(total)} of disk, and {self._cache} has "
                f"{readable(free)} free. Make room, or set {self._cache_setting} to a larger disk."
            )
        # An error names the weights too, or a user who is offline would have to fetch files twice.
        shards = filter(_SHARD.fullmatch, self.sizes)
        later = [name for name in shards if not (self.folder / name).exists() and not _SHARD.fullmatch(missing[0])]
        with show_progress(f"Downloading {self._repo}", total, bar=bar) as advance:
            for done, name in enumerate(missing):
                with self._explained(missing[done:] + later):
                    huggingface_hub.hf_hub_download(
                        self._repo,
                        name,
                        revision=self.commit,
                        cache_dir=self._cache,
                        token=self._token,
                        tqdm_class=_reporting(advance),
                    )

    def require_guessed(self) -> None:
        """Without a listing, only the files that no model does without can be missed."""
        if self._guessed:
            index = None if SINGLE in self.sizes else read_json(self.folder / INDEX)
            listed = index.get("weight_map") if index else None
            shards = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else [SINGLE]
            needed = [tokenizer_file(self.sizes) or "tokenizer.json", *shards]
            if missing := [name for name in needed if name not in self.sizes]:
                raise StartupError(f"The hub is out of reach, and the cache lacks {_named(missing)} of {self._repo}.")

    def _cached(self) -> tuple[Path, dict[str, int]] | None:
        config = huggingface_hub.try_to_load_from_cache(self._repo, self._first, self._cache, self._revision)
        if isinstance(config, str):
            with suppress(errors.CachedRepoTreeNotFoundError):
                return Path(config).parent, self._tree(Path(config).parent.name)
        return None

    def _listed(self) -> tuple[Path, dict[str, int]]:
        config = huggingface_hub.try_to_load_from_cache(self._repo, self._first, self._cache, self._revision)
        try:
            # Asked first because the download itself would wait on a silent network for ever.
            huggingface_hub.model_info(self._repo, revision=self._revision, timeout=_ANSWER_SECONDS, token=self._token)
        except Exception:
            if not isinstance(config, str):
                raise
            # Another program filled the cache and kept no listing, so the files that are there must do.
            folder, self._guessed = Path(config).parent, True
            return folder, folder_sizes(folder)
        folder = Path(
            huggingface_hub.snapshot_download(
                self._repo,
                revision=self._revision,
                cache_dir=self._cache,
                token=self._token,
                allow_patterns=self._first,
                tqdm_class=_reporting(lambda _: None),
            )
        )
        return folder, self._tree(folder.name)

    def _tree(self, commit: str) -> dict[str, int]:
        files = huggingface_hub.get_cached_repo_tree(self._repo, revision=commit, cache_dir=self._cache)
        return {file.path: file.size for file in files}

    @contextmanager
    def _explained(self, files: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise StartupError(
                f"{self._repo} is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise StartupError(f"{self._repo} has no revision {self._revision!r}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise StartupError(
                f"Unknown model {self._repo!r}: it is neither a folder nor a model on the hub. "
                "A private model needs HF_TOKEN."
            ) from None
        except errors.HfHubHTTPError as error:
            raise StartupError(
                f"Cannot get the model {self._repo!r}: it is not a folder, and the hub answered "
                f"{error.response.status_code}. Check the name, and HF_TOKEN if it is private or gated."
            ) from None
        except Exception as error:  # the client's transports each have errors of their own
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise StartupError(
                    f"Cannot download {self._repo} to {self._cache}: {error.strerror}. "
                    f"Set {self._cache_setting} to a writable folder with room."
                ) from None
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                reason = "HF_HUB_OFFLINE is set"
            raise StartupError(
                f"Cannot download {_named(files)} of {self._repo}, and {'they are' if files[1:] else 'it is'} "
                f"not cached: {reason}."
            ) from None


def _named(files: Sequence[str], most: int = 12) -> str:
    return ", ".join(files[:most]) + (f" and {len(files) - most} more" if files[most:] else "")


def _reporting(advance: Advance) -> type[tqdm]:
    """The hub client reports progress only to a tqdm class."""

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]
            advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

    return ReportingBar
