"""Each vision family, in each spelling of its checkpoint, against transformers."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cleave import LLM, SamplingParams
from cleave.errors import StartupError
from cleave.models.vision.patches import frame_groups
from cleave.offline.requests import ChatOptions, chat_request
from cleave.preprocessor.core import Preprocessor
from cleave.settings import Settings
from cleave.v1.preprocessor_pb2 import PrepareRequest
from tests.models.running import BOTH_OPS, Runner
from tests.vision_cases import cases, chat, expected, openai_messages, sample
from tests.vision_checkpoints import CLIP, SPELLINGS, tiny_vision_checkpoint

EXPECTED = expected()
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=3, prompt_logprobs=0)


@pytest.fixture(scope="module", params=SPELLINGS)
def spelling(request):
    return request.param


@pytest.fixture(scope="module")
def folder(spelling, tmp_path_factory):
    return tiny_vision_checkpoint(spelling, tmp_path_factory.mktemp(spelling))


def reference(spelling, case, folder):
    entry = EXPECTED[f"{SPELLINGS[spelling]}: {case}"]
    config = json.loads((folder / "config.json").read_text())
    token_ids = np.array(entry["token_ids"])
    scored = np.ones(len(token_ids), bool)
    if "im_patch_id" in config:  # Baidu's releases lack the last token, for video, and use the one for images
        scored = token_ids != max(json.loads((folder / "added_tokens.json").read_text()).values()) + 1
        token_ids[~scored] = config["im_patch_id"]
    return entry | {"token_ids": token_ids.tolist(), "scored": scored[1:]}


@pytest.mark.parametrize("ops", BOTH_OPS)
def test_logprobs_match_transformers(spelling, folder, ops):
    with LLM(folder, ops=ops, max_num_batched_tokens=24) as llm:  # so that chunks begin and end inside images
        replies = llm.chat([openai_messages(chat(case)) for case in cases(spelling)], GREEDY)
    for case, reply in zip(cases(spelling), replies, strict=True):
        want, got = reference(spelling, case, folder), reply.outputs[0]
        assert reply.prompt_token_ids == want["token_ids"], case
        errors = np.array([entry.logprob for entry in reply.prompt_logprobs[1:]]) - want["prompt_logprobs"]
        assert np.abs(errors[want["scored"]]).max() < 0.05, case
        assert got.token_ids == [step["ids"][0] for step in want["steps"]], case
        tops = [[other.logprob for other in entry.top] for entry in got.logprobs]
        np.testing.assert_allclose(tops, [step["logprobs"] for step in want["steps"]], atol=0.05, err_msg=case)


@pytest.mark.parametrize(("quantization", "tolerance"), [("wint8", 2 * 0.05), ("wint4", 16 * 0.05)])
def test_quantized_weights_stay_near_transformers(spelling, folder, quantization, tolerance):
    with LLM(folder, quantization=quantization) as llm:
        (reply,) = llm.chat(openai_messages(chat("pictures")), GREEDY)
    want = reference(spelling, "pictures", folder)
    errors = np.array([entry.logprob for entry in reply.prompt_logprobs[1:]]) - want["prompt_logprobs"]
    assert np.abs(errors[want["scored"]]).mean() < tolerance


def test_pixel_values_and_positions_match_transformers(spelling, folder):
    runner = Runner(folder)
    preprocessor = Preprocessor(Settings(model=str(folder)), runner.checkpoint)
    for case in cases(spelling):
        want = reference(spelling, case, folder)
        request = chat_request(openai_messages(chat(case)), GREEDY, ChatOptions())
        preparation = preprocessor.prepare(PrepareRequest(request=request))
        job = preparation.job(0)
        assert list(job.rotary_positions) == want.get("positions", [])
        attached = [preparation.pixels[media.digest] for media in job.media]
        assert {"video" if pixels.video else "image" for pixels in attached} == set(want["pixels"])
        for kind, values in want["pixels"].items():
            chosen = [pixels for pixels in attached if pixels.video == (kind == "video")]
            got = np.concatenate([as_transformers(spelling, runner.model.patcher, pixels) for pixels in chosen])
            # transformers resizes video with torchvision, which rounds a level or two away from Pillow.
            resized = case == "resized video"
            np.testing.assert_allclose(sample(got), values["sample"], atol=0.035 if resized else 0.001)
            assert resized or hashlib.sha256(levels(spelling, got)).hexdigest() == values["sha256"]


def as_transformers(spelling, patcher, pixels):
    """The encoder's input as [items, 3, values], in the order of transformers' `pixel_values`."""
    if spelling.startswith("smolvlm"):  # whole tiles of 4 x 4 patches, merged 2 x 2
        tiles = np.stack([patcher.patches(tile) for tile in frame_groups(pixels, 1)]).reshape(-1, 2, 2, 2, 2, 3, 8, 8)
        return tiles.transpose(0, 5, 1, 3, 6, 2, 4, 7).reshape(-1, 3, 32 * 32)
    span = 2 if spelling.startswith("qwen") else 1
    patches = np.concatenate(
        [patcher.patches(step.repeat(span // len(step), 0)) for step in frame_groups(pixels, span)]
    )
    return patches.reshape(len(patches), 3, -1)


def levels(spelling, values):
    mean, std = ([0.5] * 3, [0.5] * 3) if spelling.startswith("smolvlm") else CLIP.values()
    return np.rint((values * np.c_[std] + np.c_[mean]) * 255).astype(np.uint8).tobytes()


def test_missing_encoder_tensor_is_named(tmp_path):
    folder = tiny_vision_checkpoint("qwen-vl", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    del tensors["visual.blocks.1.attn.proj.bias"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the tensor visual\.blocks\.1\.attn\.proj\.bias"):
        Runner(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 4]}}, "mrope_section"),
        ("config.json", {"vision_config": {"patch_size": 0}}, "vision_config: patch_size"),
        ("preprocessor_config.json", {"image_std": [1, 1, 0]}, "preprocessor_config.json: image_std"),
    ],
)
def test_bad_vision_setting_is_named(tmp_path, name, change, message):
    path = tiny_vision_checkpoint("qwen-vl", tmp_path) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        Runner(tmp_path)
