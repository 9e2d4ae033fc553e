"""Writes vision.json: what transformers makes of tests/vision_cases.py on the small vision checkpoints.

Run as `python -m tests.reference.vision [--real]`, with torch, torchvision, transformers, av, ml-dtypes, num2words,
protobuf and sentencepiece.
`--real` writes only the entry for SmolVLM-256M-Instruct, which is otherwise kept as it is.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageFont
from transformers.video_utils import VideoMetadata

from tests.drawings import red_circle
from tests.vision_cases import EXPECTED, SIZES, Clip, cases, chat, sample
from tests.vision_checkpoints import SPELLINGS, tiny_vision_checkpoint

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ImageFont.core.HAVE_RAQM = False  # ERNIE's timestamps would otherwise depend on the libraries of this host


def load_processor(spelling, folder):
    if not spelling.startswith("ernie"):
        return hf.AutoProcessor.from_pretrained(folder, image_processor=pil_processor(spelling, folder))
    named = {
        f"{kind}{role}_token": f"<|{kind.upper()}_{role[1:].upper() or 'PLACEHOLDER'}|>"
        for kind in ("image", "video")
        for role in ("", "_start", "_end")
    }
    tokenizer = hf.LlamaTokenizer.from_pretrained(folder, add_prefix_space=False, extra_special_tokens=named)
    pictures, videos = (
        json.loads((folder / f"{name}processor_config.json").read_text()) for name in ("pre", "video_pre")
    )
    size = {"shortest_edge": pictures["min_pixels"], "longest_edge": pictures["max_pixels"]}
    return hf.Ernie4_5_VLMoeProcessor(
        hf.Ernie4_5_VLMoeImageProcessorPil(size=size),
        tokenizer,
        hf.Ernie4_5_VLMoeVideoProcessor(font=str(folder / "Roboto-Regular.ttf"), **videos),
        chat_template=tokenizer.chat_template,
    )


def pil_processor(spelling, folder):
    kind = {"smolvlm": "Idefics3", "smolvlm2": "SmolVLM", "qwen-vl": "Qwen2VL"}[spelling]
    return getattr(hf, f"{kind}ImageProcessorPil").from_pretrained(folder)


def process(processor, parts, **options):
    pictures = [part for part in parts if isinstance(part, Image.Image)]
    clips = [part for part in parts if isinstance(part, Clip)]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "video" if part in clips else "image"}
        for part in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )
    if pictures:
        options["images"] = [pictures]
    if clips:
        options["videos"] = [np.stack(clip.frames) for clip in clips]
        options["video_metadata"] = [VideoMetadata(total_num_frames=len(c.frames), fps=c.rate) for c in clips]
        options |= {"do_sample_frames": True, "fps": 2}
    inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)
    inputs.pop("video_metadata", None)
    return inputs


def describe(model, processor, parts, steps):
    inputs = process(processor, parts)
    levels = process(processor, parts, do_rescale=False, do_normalize=False)
    ids = inputs["input_ids"][0]
    entry = {"token_ids": ids.tolist(), "pixels": {}}
    for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if key in inputs:
            entry["pixels"][kind] = {
                "sha256": hashlib.sha256(levels[key].to(torch.uint8).numpy().tobytes()).hexdigest(),
                "sample": rounded(sample(inputs[key].numpy())),
            }
    if hasattr(model.model, "get_rope_index") and entry["pixels"]:
        entry["positions"] = model.model.get_rope_index(**inputs)[0].flatten().tolist()
        model.model.rope_deltas = None
    prompt = model(**inputs).logits[0, :-1].log_softmax(-1)
    entry["prompt_logprobs"] = rounded(prompt[torch.arange(len(ids) - 1), ids[1:]].tolist())
    reply = model.generate(
        **inputs, max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tops = [logits[0].log_softmax(-1).topk(3) for logits in reply.logits]
    entry["steps"] = [{"ids": top.indices.tolist(), "logprobs": rounded(top.values.tolist())} for top in tops]
    entry["reply"] = processor.decode(reply.sequences[0, len(ids) :], skip_special_tokens=True)
    return entry


def rounded(values):
    return [round(value, 3) for value in values]


def load_model(source):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report  # so the tensors' names and shapes are those that transformers expects
    return model


def tiny():
    entries = {}
    for spelling in dict.fromkeys(SPELLINGS.values()):
        with tempfile.TemporaryDirectory() as name:
            folder = tiny_vision_checkpoint(spelling, Path(name))
            model, processor = load_model(folder), load_processor(spelling, folder)
            for case in cases(spelling):
                entries[f"{spelling}: {case}"] = describe(model, processor, chat(case), 6)
                del entries[f"{spelling}: {case}"]["reply"]
    published = {
        "smolvlm": hf.Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}),
        "qwen-vl": hf.Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=12845056),
        "ernie-vl-pt": hf.Ernie4_5_VLMoeImageProcessorPil(),
    }
    for spelling, processor in published.items():
        counts = [processor.get_number_of_image_patches(height, width) for width, height in SIZES]
        entries[f"{spelling}: sizes"] = [count[0] * 64 if spelling == "smolvlm" else count // 4 for count in counts]
    return entries


def real():
    entry = describe(load_model(REAL), load_processor("smolvlm", REAL), [red_circle(), "Describe this picture."], 16)
    del entry["prompt_logprobs"]
    return {REAL: entry}


if __name__ == "__main__":
    entries = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    with torch.inference_mode():
        entries |= real() if "--real" in sys.argv else tiny()
    lines = [f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}" for name, entry in entries.items()]
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
