"""Placeholders, digests and the limits on a request's images and videos."""

import json

import numpy as np
import pytest
from PIL import Image

from cleave.checkpoint.source import open_checkpoint
from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.migration.objects import ProcessorKwargs
from cleave.preprocessor.media.expand import FAMILIES, media_expander
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.inference_pb2 import Content
from tests.checkpoints import tiny_checkpoint
from tests.drawings import data_url, filmed, pattern, saved
from tests.vision_cases import SIZES, clip, expected
from tests.vision_checkpoints import tiny_vision_checkpoint

IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
ERNIE_VIDEO = "<|VIDEO_START|><|video@placeholder|><|VIDEO_END|>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vision_checkpoint("qwen-vl", tmp_path_factory.mktemp("qwen"))


def expander(folder, **flags):
    settings = Settings(model=str(folder), **flags)
    checkpoint = open_checkpoint(settings, weights=False)
    tokenizer = load_tokenizer(checkpoint)
    media = media_expander(settings, checkpoint, tokenizer)
    return media and (lambda text, *parts: media.expand(tokenizer.encode(text), parts))


def image(image, format="PNG", **options):
    return Content(image_url=data_url(saved(image, format, **options)))


def video(*shape):
    film = clip(*shape)
    return Content(video_url=data_url(filmed(film.frames, film.rate)))


def test_text_model_has_no_expander(tmp_path):
    assert expander(tiny_checkpoint("llama", tmp_path)) is None


def test_digest_follows_the_pixels_not_the_file(qwen):
    first = pattern(56, 56)
    other = first.copy()
    other.putpixel((55, 55), (255, 255, 255))
    parts = image(first), image(first, "WEBP", lossless=True), image(other)
    expanded = expander(qwen)(IMAGE * 3, *parts)
    digests = [media.digest for media in expanded.media]
    assert digests[0] == digests[1] != digests[2]
    assert set(expanded.pixels) == set(digests)
    assert [list(media.rows) for media in expanded.media] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_digest_tells_shapes_and_speeds_apart(qwen):
    wide, tall = (image(Image.new("RGB", size)) for size in ((112, 56), (56, 112)))
    slow, fast = video(56, 56, 4, 2), video(56, 56, 4, 4)
    assert len(expander(qwen)(IMAGE * 2 + VIDEO * 2, wide, tall, slow, fast).pixels) == 4


@pytest.mark.parametrize("text", ["", IMAGE, IMAGE * 2, VIDEO + IMAGE, IMAGE + VIDEO + IMAGE])
def test_placeholders_must_match_the_parts(qwen, text):
    with pytest.raises(InvalidRequest, match=r"have 1 image\(s\) and 1 video\(s\), but the chat template"):
        expander(qwen)(text, image(pattern(56, 56)), video(56, 56, 2, 2))


def test_error_says_which_attachment(qwen):
    with pytest.raises(InvalidRequest, match=r"Attachment 2 \(image_url\) cannot be used: it is not a PNG") as raised:
        expander(qwen)(IMAGE * 2, image(pattern(56, 56)), Content(image_url=data_url(b"text")))
    assert raised.value.param == "messages"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_media_items": 1}, "max-media-items"),
        ({"max_media_bytes": 100}, "max-media-bytes"),
        ({"max_media_pixels": 3135}, "max-media-pixels"),
    ],
)
def test_limit_is_named_by_its_flag(qwen, flags, message):
    with pytest.raises(InvalidRequest, match=message):
        expander(qwen, **flags)(IMAGE * 2, *[image(pattern(56, 56))] * 2)


def test_reading_stops_at_the_image_that_overflows_the_context(qwen, site):
    parts = [Content(image_url=site.page(f"/{number}", saved(pattern(112, 112)))) for number in range(4)]
    with pytest.raises(ContextLengthExceeded, match=r"^This model's maximum context length is 20 tokens"):
        expander(qwen, max_model_len=20, allowed_media_domains=[site.host])(IMAGE * 4, *parts)
    assert site.asked == ["/0", "/1"]


def test_videos_shrink_to_share_the_context(qwen):
    parts = [video(168, 168, 8, 2)] * 2
    assert len(expander(qwen)(VIDEO * 2, *parts).token_ids) == 2 * 4 * 6 * 6
    assert len(expander(qwen, max_model_len=100)(VIDEO * 2, *parts).token_ids) == 2 * 4 * 3 * 3


@pytest.mark.parametrize(("spelling", "text"), [("qwen-vl", VIDEO), ("ernie-vl-pt", ERNIE_VIDEO)])
def test_video_of_one_frame_fills_one_step(tmp_path, spelling, text):
    (pixels,) = expander(tiny_vision_checkpoint(spelling, tmp_path))(text, video(56, 84, 1, 25)).pixels.values()
    assert list(pixels.shape) == [2, 84, 56, 3]


def test_ernie_writes_the_time_without_the_publishers_font(tmp_path):
    (tiny_vision_checkpoint("ernie-vl-pt", tmp_path) / "Roboto-Regular.ttf").unlink()
    grey = Content(video_url=data_url(filmed([Image.new("RGB", (168, 168), "grey")] * 2, 1)))
    (pixels,) = expander(tmp_path)(ERNIE_VIDEO, grey).pixels.values()
    first, second = np.frombuffer(pixels.data, np.uint8).reshape(pixels.shape)
    assert (first[:28] != second[:28]).any()
    assert (first[28:] == 128).all()


def test_smolvlm_refuses_video(tmp_path):
    with pytest.raises(InvalidRequest, match="takes images, but no video"):
        expander(tiny_vision_checkpoint("smolvlm", tmp_path))("Hello", video(56, 56, 2, 2))


@pytest.mark.parametrize(
    ("spelling", "processor", "config"),
    [
        ("smolvlm", {"size": {"longest_edge": 2048}}, {"scale_factor": 4}),
        ("qwen-vl", {"min_pixels": 3136, "max_pixels": 12845056}, {}),
        ("ernie-vl-pt", {}, {}),
    ],
)
def test_token_counts_match_transformers_at_the_published_sizes(tmp_path, spelling, processor, config):
    folder = tiny_vision_checkpoint(spelling, tmp_path)
    fields = json.loads((folder / "config.json").read_text()) | config
    fields["vision_config"] |= {"image_size": 512, "patch_size": 16} if spelling == "smolvlm" else {}
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoint = open_checkpoint(Settings(model=str(folder)), weights=False)
    family = FAMILIES[checkpoint.config.model_type](checkpoint, load_tokenizer(checkpoint), ProcessorKwargs())
    assert [len(family.image(Image.new("1", size)).rows) for size in SIZES] == expected()[f"{spelling}: sizes"]
