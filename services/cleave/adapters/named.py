"""The adapters that settings name: those of `--lora-modules`, and a `--model` that is one or has one beside it."""

import json
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import huggingface_hub
from pydantic import AfterValidator, StringConstraints

from cleave.adapters.config import CONFIG, MERGE
from cleave.adapters.files import WEIGHTS
from cleave.adapters.store import is_local, open_adapter
from cleave.checkpoint.embedding import read_embedding, read_modules
from cleave.checkpoint.files import Section, folder_sizes, parse, read_json, read_text
from cleave.checkpoint.hub import HubModel
from cleave.checkpoint.selection import small_files
from cleave.checkpoint.shards import INDEX, SINGLE
from cleave.checkpoint.source import Checkpoint, open_checkpoint
from cleave.errors import StartupError
from cleave.settings import NO_NAME, Settings
from cleave.v1.cluster_pb2 import Adapter

log = logging.getLogger(__name__)

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _GivenAdapter(Section):
    name: _Text
    path: _Text
    digest: Annotated[str, AfterValidator(lambda text: bytes.fromhex(text).hex())] = ""  # once it has been read


def named_adapters(settings: Settings) -> dict[str, Adapter]:
    adapters = {}
    for module in _modules(settings):
        if module.digest:
            adapters[module.name] = Adapter(digest=bytes.fromhex(module.digest), source=module.path)
        else:
            with about(module.name):
                adapters[module.name], _ = open_adapter(settings, module.path)
    return adapters


def with_adapters(settings: Settings) -> Settings:
    """Settings whose `model` is a base model, and whose adapters stay the versions that they are now."""
    settings = _with_base(settings)
    if not (adapters := named_adapters(settings)):
        return settings
    modules = [{"name": name, "path": each.source, "digest": each.digest.hex()} for name, each in adapters.items()]
    return settings.changed(lora_modules=modules)


def with_adapter_beside(settings: Settings) -> Settings:
    """For a new version of a model that has been through `with_adapters`: the adapter that lies beside it now."""
    place, names = _place(settings.model), settings.model_names
    kept = [each.model_dump() for each in _modules(settings) if each.name not in names or _place(each.path) != place]
    return with_adapters(settings.changed(lora_modules=kept))


def check_adapter_names(models: Sequence[Settings]) -> None:
    """One name cannot stand for two models' adapters, or for one's adapter and for another."""
    counts = Counter(name for each in models for name in {*each.model_names, *(one.name for one in _modules(each))})
    if twice := [name for name, count in counts.items() if count > 1]:
        raise StartupError(f"--lora-modules: {twice[0]} is also the name of another model, or of an adapter of one.")


@contextmanager
def about(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The adapter {name}: {error.message}") from None


def _modules(settings: Settings) -> list[_GivenAdapter]:
    modules: dict[str, _GivenAdapter] = {}
    for text in settings.lora_modules:
        name, equals, path = text.partition("=")
        try:
            fields = json.loads(text) if text.lstrip().startswith("{") or not equals else {"name": name, "path": path}
        except (ValueError, RecursionError):
            raise StartupError(f"--lora-modules: {text[:200]!r} is neither NAME=PATH nor a JSON object.") from None
        module = parse(_GivenAdapter, fields, "--lora-modules")
        if module.name in modules:
            raise StartupError(f"--lora-modules: two adapters have the name {module.name}.")
        if module.name in settings.model_names and not module.digest:
            raise StartupError(f"--lora-modules: {module.name} is a name of the model itself.")
        if module.name in NO_NAME and not module.digest:
            raise StartupError(f"--lora-modules: the name {module.name} stands for the default model. Choose another.")
        modules[module.name] = module
    return list(modules.values())


def _with_base(settings: Settings) -> Settings:
    """A model's own adapter takes the model's names, and so answers in its place."""
    model, (names, hub) = settings.model, _listing(settings, settings.model, settings.revision)
    if not {CONFIG, WEIGHTS, "adapter_model.bin"} & {name.lower() for name in names}:
        return settings
    beside, source = SINGLE in names or INDEX in names, f"{model}@{hub.commit}" if hub else model
    if beside and _place(model) in [_place(module.path) for module in _modules(settings)]:
        return settings
    with about(f"beside the weights of {model}" if beside else model):
        adapter, files = open_adapter(settings, source)
    own = [{"name": name, "path": adapter.source, "digest": adapter.digest.hex()} for name in settings.model_names]
    settings = settings.changed(served_model_name=settings.model_names, lora_modules=(*own, *settings.lora_modules))
    if beside:
        advice = f"If the weights have it merged in, keep it apart with --lora-modules NAME={model}."
        log.warning("The adapter beside the weights of %s is applied to every request. %s", model, advice)
        return settings
    if not (base := files.config.base_model_name_or_path):
        raise StartupError(f"{model} names no base model. Pass that as --model, with --lora-modules NAME={model}.")
    with about(f"{model} has the base model {base}"):
        if is_local(base) and not os.path.isdir(os.path.expanduser(base)):
            raise StartupError(f"there is no such folder. Pass the base as --model, with --lora-modules NAME={model}.")
        if CONFIG in _listing(settings, base, files.config.revision)[0]:
            raise StartupError("that has an adapter too, and two cannot be stacked.")
    log.info("%s is an adapter of %s", model, base)
    settings = settings.changed(model=base, revision=None if is_local(base) else files.config.revision)
    with about(f"{model} has the base model {base}"):
        checkpoint = open_checkpoint(settings, weights=False)
        if hub:
            hub.fetch(small_files(names, checkpoint.config, templates=True), bar=False)
        _check_pooling(files.folder, checkpoint)
    return settings.changed(chat_template=settings.chat_template or _chat_template(files.folder))


def _check_pooling(folder: Path, base: Checkpoint) -> None:
    """sentence-transformers saves its pooling with the adapter, and the base model's would give other vectors."""
    if read_modules(folder) and not base.classifier and read_embedding(folder, base.config).pooling != base.pooling:
        raise StartupError(f"the pooling in its modules.json is not the base model's. {MERGE}")


def _listing(settings: Settings, model: str, revision: str | None) -> tuple[Collection[str], HubModel | None]:
    """Nothing for what is no folder, which is for the reader of checkpoints to name."""
    if not model or is_local(model):
        return folder_sizes(path) if os.path.isdir(path := Path(os.path.expanduser(model))) and model else (), None
    cache = settings.download_dir and settings.download_dir.expanduser()
    try:
        cached = isinstance(huggingface_hub.try_to_load_from_cache(model, CONFIG, cache, revision), str)
    except ValueError:
        return (), None
    hub = HubModel(model, revision, cache, settings.hf_token, first=CONFIG if cached else "config.json")
    return hub.sizes, hub


def _place(source: str) -> str:
    return os.path.realpath(os.path.expanduser(source)) if is_local(source) else source.partition("@")[0]


def _chat_template(folder: Path) -> str | None:
    """The one that the adapter was trained with, if it was saved."""
    older = (read_json(folder / "tokenizer_config.json") or {}).get("chat_template")
    return read_text(folder / "chat_template.jinja") or (older if isinstance(older, str) else None)
