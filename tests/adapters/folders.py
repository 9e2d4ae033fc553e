"""Writes again the adapters that peft saved for tests/reference/lora.json, with the same seeded weights."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import random, tiny_checkpoint

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


@cache
def cases():
    return json.loads((Path(__file__).parents[1] / "reference" / "lora.json").read_text())


def factors(module, outputs, rank, inputs, gain, seed=""):
    a = random(f"{seed}{module}.A", rank, inputs, deviation=inputs**-0.5)
    b = random(f"{seed}{module}.B", outputs, rank, deviation=gain * rank**-0.5)
    return {f"{PREFIX}{module}.lora_{name}.weight": each.astype(np.float32) for name, each in (("A", a), ("B", b))}


def write_adapter(case, folder, base=None, *, seed="", tensors=None, **fields):
    """`fields` change its config and `tensors` its weights, where None removes one. Another `seed` gives others."""
    saved, weights = cases()[case], {}
    for module, shape in saved["modules"].items():
        weights |= factors(module, *shape, saved["gain"], seed)
    for name in saved["copies"] if base else ():
        own = load_file(base / "model.safetensors")
        table = own.get(name.replace(".base_layer", ""), own["model.embed_tokens.weight"])
        weights[PREFIX + name] = table.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each for name, each in (weights | (tensors or {})).items() if each is not None}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(saved["config"] | {"base_model_name_or_path": str(base or "")} | fields))
    return folder


def write_base(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return tiny_checkpoint(cases()[case]["base"], folder)
