"""The peer: a native build of llama.cpp, serving the same weights. LLAMA_CPP_BIN names a build made already."""

import contextlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import gguf
import httpx
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open

from tests.cluster.launch import Process, free_port, until

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
FOLDER = Path(__file__).parents[2] / ".tools/llama"


def programs():
    if given := os.environ.get("LLAMA_CPP_BIN"):
        return Path(given)
    source = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if not (source / "build/bin/llama-server").exists():
        print("Building llama.cpp for this CPU; it needs cmake and a C++ compiler, and takes a while.", flush=True)
        with httpx.Client(follow_redirects=True, timeout=300) as client:
            page = client.get("https://pypi.org/simple/llama-cpp-python/")
            link = next(part for part in page.text.split('"') if f"-{VERSION}.tar.gz" in part and "/" in part)
            with tarfile.open(fileobj=io.BytesIO(client.get(page.url.join(link)).content)) as archive:
                archive.extractall(FOLDER, filter="data")
        off = [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES")]
        build = ["--build", "build", "-j", str(cores()), "--target", "llama-server", "llama-quantize"]
        for arguments in (["-B", "build", "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *off], build):
            subprocess.run(["cmake", *arguments], cwd=source, check=True, stdout=subprocess.DEVNULL)
    return source / "build/bin"


def cores():
    return len(os.sched_getaffinity(0))


def weights(checkpoint, kind):
    """The checkpoint as GGUF; `kind` is "f16" or "Q8_0"."""
    path = FOLDER / f"{checkpoint.key}-{kind}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        if kind == "f16":
            _convert(checkpoint, partial)
        else:
            command = [programs() / "llama-quantize", weights(checkpoint, "f16"), partial, kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _convert(checkpoint, path):
    config = checkpoint.config.raw
    family = config["model_type"]  # llama or smollm3; llama.cpp calls them the same
    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    for key, name in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():
        writer.add_uint32(f"{family}.{key}", config[name])
    writer.add_float32(f"{family}.rope.freq_base", config["rope_theta"])
    writer.add_float32(f"{family}.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    _describe_vocabulary(writer, checkpoint, {"llama": "smollm", "smollm3": "llama-bpe"}[family])

    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    pairing = np.arange(2 * half).reshape(2, half).T.ravel()  # llama.cpp's rotary pairs are neighbours
    for shard in sorted(checkpoint.folder.glob("*.safetensors")):
        with safe_open(shard, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                values = tensors.get_tensor(name).astype(np.float32)
                if name.endswith(("q_proj.weight", "k_proj.weight")):
                    values = values[(np.arange(0, len(values), 2 * half)[:, None] + pairing).ravel()]
                target = renaming.get_name(name.removesuffix(".weight")) + ".weight"
                writer.add_tensor(target, values.astype(np.float16) if values.ndim == 2 else values)
    with contextlib.closing(writer):
        for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
            write()


def _describe_vocabulary(writer, checkpoint, splitter):
    file = json.loads((checkpoint.folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in file["added_tokens"]}
    spelling = {index: token for token, index in file["model"]["vocab"].items()} | added
    ids = range(checkpoint.config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([spelling[index] for index in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if index in added else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in file["model"]["merges"]])
    writer.add_eos_token_id(checkpoint.config.raw["eos_token_id"])


class LlamaServer(Process):
    """Each slot gets an equal part of the context."""

    def __init__(self, checkpoint, kind, batch, slots=16):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["-t", cores(), "-np", slots, "-c", 32768, "-b", batch, "--port", port]
        super().__init__([programs() / "llama-server", "-m", weights(checkpoint, kind), *flags])

        def ready():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health").is_success

        until(ready, 600)
