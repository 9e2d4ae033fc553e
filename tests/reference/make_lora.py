"""Writes lora.json: adapters as peft saves them, and what it computes with them in float32.

From the repository's root, in an environment with torch, transformers, peft, pillow, av and ml_dtypes:

    python -m tests.reference.make_lora
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from tests.adapters.folders import CONFIG, PREFIX, WEIGHTS, factors
from tests.checkpoints import tiny_checkpoint
from tests.reference import vision
from tests.reference.make_models import greedy, load, rounded, story
from tests.vision_cases import chat, expected
from tests.vision_checkpoints import SPELLINGS, tiny_vision_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL = {"target_modules": "all-linear"}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
QUERY = {"target_modules": ["q_proj"]}
SHARED = ["shared_experts.gate_proj", "shared_experts.up_proj", "shared_experts.down_proj"]
PATTERNS = {
    "rank_pattern": {"v_proj": 20, r"layers\.1\.mlp\..*": 1},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 2, "up_proj": 3},
}
# Each has its base, the size of its updates, and the arguments of LoraConfig.
CASES = {
    "all-linear": ("llama3", 0.15, ALL | {"r": 16, "lora_alpha": 32}),
    "default": ("llama3", 0.5, {}),
    "rslora": ("llama3", 0.2, ALL | {"r": 70, "lora_alpha": 12, "use_rslora": True}),
    "patterns": ("llama3", 0.2, ALL | PATTERNS | {"r": 5}),
    "one-layer": ("llama3", 0.3, {"r": 3, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
    "head": ("llama3", 0.5, {"target_modules": ["o_proj", "lm_head"]}),
    "tied-head": ("qwen3", 0.5, {"target_modules": ["q_proj", "lm_head"]}),
    "moe": ("granitemoe", 0.5, {"target_modules": ATTENTION}),
    "shared-experts": ("ernie4_5_moe", 0.5, {"target_modules": ["v_proj", *SHARED]}),
    "experts": ("ernie4_5_moe", 0.3, ALL | {"r": 6}),  # with 5, two experts all but tie for one token
    "qwen-experts": ("qwen3_moe", 0.3, ALL | {"r": 12, "use_rslora": True}),
    "one-stack": ("qwen3_moe", 0.5, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "granite-experts": ("granitemoe", 0.5, {"target_parameters": ["gate_up_proj", "router.weight"], **QUERY}),
    "bert": ("bert", 0.3, {"target_modules": ["query", "value", "output.dense"]}),
    "smolvlm": ("smolvlm", 0.3, ALL | {"r": 4}),
    "qwen-vl": ("qwen-vl", 0.3, ALL | {"r": 4}),
    "smollm2": (SMOL, 0.05, ALL | {"r": 16, "lora_alpha": 32}),
}


def saved_by_peft(model, gain, options, folder):
    """Gives its factors the seeded values."""
    get_peft_model(model, LoraConfig(**options)).save_pretrained(folder)
    tensors, modules = load_file(folder / WEIGHTS), {}
    for name in [name for name in tensors if name.endswith(".lora_A.weight")]:
        module, b = name.removeprefix(PREFIX).removesuffix(".lora_A.weight"), name.replace("lora_A", "lora_B")
        modules[module] = [len(tensors[b]), *tensors[name].shape]
        tensors |= factors(module, *modules[module], gain)
    save_file(tensors, folder / WEIGHTS)
    config = json.loads((folder / CONFIG).read_text()) | {"base_model_name_or_path": ""}
    copies = [name.removeprefix(PREFIX) for name in tensors if "lora_" not in name]
    return {"gain": gain, "config": config, "modules": modules, "copies": copies}


def picture_inputs(base, folder, config):
    if base != "qwen-vl":
        return vision.process(vision.load_processor(base, folder), chat("pictures"))
    # Its whole processor would need torchvision.
    ids = torch.tensor([expected()["qwen-vl: pictures"]["token_ids"]])
    pictures = [part for part in chat("pictures") if not isinstance(part, str)]
    pixels = vision.pil_processor(base, folder)(pictures, return_tensors="pt")
    return {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int(), **pixels}


def make_case(base, gain, options, folder):
    prompts = [np.random.RandomState(length).randint(5, 512, length).tolist() for length in (1, 40)]
    if base == SMOL:
        source, prompts = base, AutoTokenizer.from_pretrained(base)(["The capital of France is", story(4)]).input_ids
    else:
        source = (tiny_vision_checkpoint if base in SPELLINGS else tiny_checkpoint)(base, folder)
    loader = vision.load_model if base in SPELLINGS else (lambda at: load(at, AutoModel)) if base == "bert" else load
    entry = {"base": base} | saved_by_peft(loader(source), gain, options, folder / "adapter")
    model = PeftModel.from_pretrained(loader(source), folder / "adapter").eval()
    if base in SPELLINGS:
        inputs = picture_inputs(base, source, model.config)
        ids, logprobs = inputs["input_ids"][0], model(**inputs).logits[0, :-1].log_softmax(-1)
        return entry | {"prompt_logprobs": rounded(logprobs[torch.arange(len(ids) - 1), ids[1:]])}
    if base == "bert":
        states = model(input_ids=torch.tensor(prompts[1:])).last_hidden_state
        return entry | {"prompt": prompts[1], "cls": rounded(states[0, 0])}
    return entry | {"replies": [greedy(model, prompt, 12) for prompt in prompts]}


if __name__ == "__main__":
    lines = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            lines.append(f'"{name}":' + json.dumps(make_case(*case, Path(folder)), separators=(",", ":")))
    (Path(__file__).parent / "lora.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
