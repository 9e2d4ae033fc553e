"""Video files as people send them."""

import io
import time
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from cleave.errors import InvalidRequest
from cleave.preprocessor.media import video
from cleave.preprocessor.media.video import Video
from tests.drawings import filmed, pattern, saved

GREYS = [Image.new("RGB", (64, 48), (level,) * 3) for level in range(0, 240, 12)]
MP4 = filmed(GREYS, 10, "mp4", "libx264", "yuv420p")


def opened(data, max_pixels=1_000_000, seconds=60):
    return Video(data, max_pixels, time.monotonic() + seconds)


@pytest.mark.parametrize(
    ("format", "codec", "pixel_format"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mov", "libx264", "yuv420p10le"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("webm", "libvpx", "yuv420p"),
        ("mov", "libx265", "yuv420p"),
        ("mp4", "libsvtav1", "yuv420p"),
        ("matroska", "ffv1", "bgr0"),
        ("avi", "mpeg4", "yuv420p"),
    ],
)
def test_chosen_frames_come_back_in_order(format, codec, pixel_format):
    clip = opened(filmed(GREYS, Fraction(30000, 1001), format, codec, pixel_format))
    assert (clip.length, clip.size()) == (20, (64, 48))
    assert clip.rate == pytest.approx(29.97, abs=0.01)
    assert [np.mean(frame) for frame in clip.frames([0, 7, 19, 19])] == pytest.approx([0, 84, 228, 228], abs=4)


def test_animated_gif_is_a_video():
    clip = opened(saved(GREYS[0], "GIF", save_all=True, append_images=GREYS[1:], duration=200))
    assert (clip.length, clip.rate) == (20, 5)
    assert [np.mean(frame) for frame in clip.frames([3, 19])] == [36, 228]


def test_recording_with_uneven_frames_gets_its_true_rate():
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as container:
        stream = container.add_stream("libvpx", rate=1000, width=64, height=48)
        for milliseconds in (0, 90, 400, 410, 2000):
            frame = av.VideoFrame.from_image(GREYS[1])
            frame.pts, frame.time_base = milliseconds, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert opened(file.getvalue()).rate == 2


def test_video_stored_on_its_side_is_turned_upright():
    stored = pattern(64, 48)
    clip = opened(filmed([stored], 1, rotation=-90))  # a phone held upright: shown turned clockwise
    assert clip.size() == (48, 64)
    assert (np.asarray(next(clip.frames([0]))) == np.rot90(np.asarray(stored), -1)).all()


def test_playlist_is_refused_and_nothing_it_names_is_opened(site, tmp_path, monkeypatch):
    url = site.page("/clip.mp4", MP4)
    (tmp_path / "clip.mp4").write_bytes(MP4)
    monkeypatch.chdir(tmp_path)
    for playlist in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile clip.mp4\n",
    ):
        with pytest.raises(InvalidRequest, match="not a whole MP4"):
            opened(playlist.encode())
    assert site.asked == []


def sound_only():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "limits", "message"),
    [
        (b"", {}, "not a whole MP4"),
        (MP4[: len(MP4) // 2], {}, "not a whole MP4"),
        (saved(GREYS[0]), {}, "not a whole MP4"),
        (sound_only(), {}, "no video track"),
        (MP4, {"max_pixels": 3000}, "64 x 48 pixels, more than 3000"),
        (filmed([Image.new("RGB", (640, 480))], 1, "mp4", "libx264", "yuv420p"), {"max_pixels": 3000}, "max-media-pix"),
        (filmed(GREYS[:2], 1, "avi", "huffyuv"), {}, "codec, huffyuv, is not supported"),
        (filmed(GREYS[:2], Fraction(1, 50_000), "matroska", "ffv1", "bgr0"), {}, "more than 24 hours"),
        (MP4, {"seconds": -1}, "took too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_video_is_refused_with_the_cause(data, limits, message):
    with pytest.raises(InvalidRequest, match=message):
        opened(data, **limits).size()


def test_overlong_video_is_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(video, "MAX_DECODED_PIXELS", 19 * 64 * 48)
    with pytest.raises(InvalidRequest, match="more than 19 frames"):
        opened(MP4)


@pytest.mark.parametrize("data", [MP4, filmed(GREYS, 10, "webm", "libvpx", "yuv420p")], ids=["mp4", "webm"])
def test_damaged_video_gives_its_frames_or_a_clear_error(data):
    random = np.random.RandomState(0)
    for _ in range(60):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.randint(len(data), size=3)] = random.randint(256, size=3)
        try:
            clip = opened(damaged.tobytes())
            assert clip.rate > 0
            assert len(list(clip.frames([0, clip.length - 1]))) == 2
        except InvalidRequest as error:
            assert error.message.startswith("it")
