"""The flags that came from vLLM and FastDeploy do what they do there."""

import json
import threading

import pytest
from PIL import Image

from cleave import LLM, SamplingParams
from cleave.errors import InvalidRequest, StartupError
from tests.checkpoint.test_hub import Hub
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, Process
from tests.preprocessor.asking import Model, chat, user
from tests.preprocessor.media.test_expand import IMAGE, VIDEO, expander, image, video
from tests.vision_checkpoints import tiny_vision_checkpoint


def test_llm_takes_vllms_keywords_and_a_seed_repeats_a_run(tmp_path, caplog):
    folder = tiny_checkpoint("llama", tmp_path)

    def run(seed):
        keywords = {"dtype": "bfloat16", "trust_remote_code": True, "max_model_len": "0.1k", "max_num_seqs": None}
        with LLM(folder, seed=seed, tokenizer=folder, quantization=None, **keywords) as llm:
            params = SamplingParams(max_tokens=12, temperature=5, ignore_eos=True)
            return [each.outputs[0].token_ids for each in llm.generate(["a", "a"], params, progress=False)]

    first = run(0)
    assert first == run(0) != run(1) and first[0] != first[1]
    assert "`trust_remote_code` is accepted but has no effect" in caplog.text
    with pytest.raises(StartupError, match=r"(?s)3 settings.*`quantization`.*`kv_cache_dtype`.*`port`"):
        LLM(folder, quantization="awq", kv_cache_dtype="fp8", port=1)


def test_defaults_lie_between_the_publishers_and_the_requests(tmp_path):
    folder = tiny_checkpoint("llama", tmp_path, chat_template="{{ mood }} {{ tone }} {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7, "top_p": 0.25}))
    overrides = {"top_k": 3, "max_new_tokens": 5}
    model = Model(folder, override_generation_config=overrides, default_chat_template_kwargs={"mood": 1, "tone": 2})
    sampling = model.job("Hi", sampling={"top_p": 0.75}).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.5, 3, 0.75, 5)
    assert model.text(chat(user("Hi"), kwargs={"tone": 3})) == "1 3 Hi"
    neutral = Model(folder, generation_config="vllm").job("Hi").sampling
    assert (neutral.temperature, neutral.top_k, neutral.top_p) == (1, 0, 1)


def test_processor_kwargs_size_images_and_video_and_limits_count_each_kind(tmp_path):
    folder = tiny_vision_checkpoint("qwen-vl", tmp_path)
    square, film = image(Image.new("RGB", (448, 448))), video(56, 56, 64, 8)

    def shape(text, part, **kwargs):
        (pixels,) = expander(folder, mm_processor_kwargs=kwargs)(text, part).pixels.values()
        return list(pixels.shape)

    assert shape(IMAGE, square, max_pixels=112 * 112) == [1, 112, 112, 3]
    assert shape(IMAGE, square, image_min_pixels=896 * 896, image_max_pixels=896 * 896) == [1, 896, 896, 3]
    assert (shape(VIDEO, film)[0], shape(VIDEO, film, fps=1)[0]) == (16, 8)  # of 8 seconds
    limited = expander(folder, limit_mm_per_prompt={"image": 1, "video": 0})
    limited(IMAGE, square)
    for text, *parts in ((IMAGE * 2, square, square), (VIDEO, film)):
        with pytest.raises(InvalidRequest, match="--limit-mm-per-prompt"):
            limited(text, *parts)


def test_a_model_is_downloaded_to_download_dir_and_found_there_again(tmp_path):
    tiny_checkpoint("bert", tmp_path / "some/model")
    hub = Hub(tmp_path)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "unused")}
    command = [*CLEAVE, "serve", "some/model", "--download-dir", tmp_path / "here", "--port", 0]
    for offline in "01":
        with Process(command, env | {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": offline}) as serve:
            serve.wait_for("Starting 1 preprocessor")
    hub.stop()
    assert list((tmp_path / "here").glob("*/snapshots/*/model.safetensors")) and not (tmp_path / "unused").exists()
