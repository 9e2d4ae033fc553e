"""Opens the model that the settings name, from a folder or the hub."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cleave.checkpoint import files
from cleave.checkpoint.classifier import Classifier, implied_overrides, read_classifier
from cleave.checkpoint.config import ModelConfig, parse_config
from cleave.checkpoint.embedding import plain_embedding, read_embedding
from cleave.checkpoint.generation import GenerationDefaults, read_generation
from cleave.checkpoint.hub import HubModel
from cleave.checkpoint.key import model_key, weights_digest
from cleave.checkpoint.selection import is_known, small_files
from cleave.checkpoint.shards import list_tensors, shard_names
from cleave.errors import StartupError
from cleave.settings import Settings
from cleave.v1.inference_pb2 import Pooling

# As a folder's revision, it comes before the version of the weights, which `cleave serve` has established.
PINNED = "pinned:"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    key: str  # hexadecimal; names the weights, the config and the tokenizer
    max_model_len: int
    generation: GenerationDefaults
    pooling: Pooling  # the method is never MODEL, and `normalize` is set
    lowercase: bool  # an embedder that wants its texts lowered before they are tokenized
    shards: tuple[Path, ...]  # a hub model's exist only once it has been opened with its weights
    weight_bytes: int
    small_files: tuple[str, ...]  # all that is read beside the shards
    commit: str | None  # of a hub model
    classifier: Classifier | None  # of a reranker or a classifier, which does nothing else
    overrides: dict[str, Any]  # of config.json's fields

    def read_json(self, name: str) -> dict[str, Any] | None:
        return files.read_json(self.folder / name)

    def read_text(self, name: str) -> str | None:
        return files.read_text(self.folder / name)


def open_checkpoint(settings: Settings, *, weights: bool, progress: bool = False) -> Checkpoint:
    """Checks all that can be checked before the weights are downloaded. `progress` allows a bar on a terminal."""
    folder, sizes, hub = _locate(settings)
    if (raw := files.read_json(folder / "config.json")) is None:
        raise StartupError(f"{settings.model} has no config.json, so it is not a model in Hugging Face's format.")
    given = json.loads(settings.hf_overrides or "{}")
    overrides = given if "architectures" in given else implied_overrides(settings.model, raw) | given
    config = parse_config(raw | overrides)
    small = small_files(sizes, config, templates=settings.chat_template is None)
    if hub:
        hub.fetch(small, bar=progress)
        hub.require_guessed()
    classifier = read_classifier(folder, config)
    # sentence-transformers saves no output head, though the config may still name a generating architecture.
    if classifier or (config.tied is False and "modules.json" in sizes):
        config = replace(config, generates=False)
    embedding = plain_embedding(config) if classifier else read_embedding(folder, config)
    generation = read_generation(folder, config)
    max_model_len = _max_model_len(settings, config, embedding.max_tokens)

    names = shard_names(folder, sizes, settings.model)
    shards = tuple(folder / name for name in names)
    if weights:
        if hub:
            hub.fetch(names, bar=progress)
        list_tensors(shards)  # a truncated shard is named now, not by every worker
    version = hub.commit if hub else (settings.revision or "").removeprefix(PINNED)
    version = version or weights_digest(shards, settings.cache_folder, bar=progress)
    return Checkpoint(
        folder=folder,
        config=config,
        key=model_key(folder, config, version),
        max_model_len=max_model_len,
        generation=generation,
        pooling=embedding.pooling,
        lowercase=embedding.lowercase,
        shards=shards,
        weight_bytes=sum(sizes[name] for name in names),
        small_files=tuple(small),
        commit=hub.commit if hub else None,
        classifier=classifier,
        overrides=overrides,
    )


def _locate(settings: Settings) -> tuple[Path, dict[str, int], HubModel | None]:
    """The model's folder, the size of each of its files, and where to fetch those that are not there yet."""
    if not settings.model:
        raise StartupError("No model was given. Pass --model with a Hugging Face id or a folder.")
    path = Path(os.path.expanduser(settings.model))
    if os.path.isdir(path):
        if settings.revision and not settings.revision.startswith(PINNED):
            raise StartupError(f"--revision is for hub models, and {settings.model} is a folder.")
        sizes = files.folder_sizes(path)
        for name in sizes:  # most of these files are optional, so a misnamed one would be passed over in silence
            if is_known(name.lower()) and not (path / name.lower()).exists():
                raise StartupError(f"{path / name} must be named {name.lower()}.")
        # Only a file system that ignores letter case gets here with such a name.
        sizes = {name.lower() if is_known(name.lower()) else name: size for name, size in sizes.items()}
        return path.absolute(), sizes, None
    if os.path.exists(path):
        raise StartupError(f"{settings.model} is a file. Pass the folder that holds config.json and the safetensors.")
    if settings.model.startswith(("/", ".", "~")):
        raise StartupError(f"Unknown model: the folder {settings.model} does not exist.")
    hub = HubModel(settings.model, settings.revision, settings.download_dir, settings.hf_token)
    return hub.folder, hub.sizes, hub


def _max_model_len(settings: Settings, config: ModelConfig, trained: int | None) -> int:
    if settings.max_model_len is None:
        return min(config.context, trained or config.context)
    if settings.max_model_len > config.context:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's context of {config.context} tokens."
        )
    return settings.max_model_len
