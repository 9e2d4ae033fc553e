"""Decodes chosen frames of a video file, from its own bytes alone."""

import io
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from PIL import Image

from cleave.errors import InvalidRequest
from cleave.preprocessor.media.images import check_size

MAX_FRAMES = 250_000
MAX_HOURS = 24  # a few frames can claim any length, and rotary positions follow the clock
MAX_DECODED_PIXELS = 40_000_000_000  # ten minutes of 1080p at 30 frames a second

# What cameras, editors and browsers write. FFmpeg's hundreds of other decoders never see a user's bytes.
_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "png", "gif")
# No format here is a playlist, and with no protocol allowed FFmpeg can open nothing that a file refers to.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif",
    "codec_whitelist": ",".join(_DECODERS),
    "protocol_whitelist": "none",
}


class Video:
    """`length` frames, at `rate` frames a second. All work on it ends at `deadline`, on the monotonic clock."""

    def __init__(self, data: bytes, max_pixels: int, deadline: float) -> None:
        self._data, self._max_pixels, self._deadline = data, max_pixels, deadline
        with self._stream() as stream:
            check_size(stream.width, stream.height, max_pixels)
            limit = min(MAX_FRAMES, MAX_DECODED_PIXELS // max(stream.width * stream.height, 1))
            times = []  # headers often omit the count of frames, or misstate it
            for packet in self._packets(stream):
                if packet.size and not packet.is_discard:
                    times.append((packet.dts or 0) if packet.pts is None else packet.pts)
                if len(times) > limit:
                    raise InvalidRequest(f"it has more than {limit} frames, the most for a video of its size")
            if not times:
                raise InvalidRequest("it has no frames")
            self.length = len(times)
            self.rate = _frame_rate(stream.average_rate, len(times), (max(times) - min(times)) * stream.time_base)
        if self.length / self.rate > MAX_HOURS * 3600:
            raise InvalidRequest(f"it lasts more than {MAX_HOURS} hours")

    def size(self) -> tuple[int, int]:
        """Width and height as shown. Only a decoded frame says whether the video is stored on its side."""
        (first,) = self.frames([0])
        return first.size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """One upright RGB image for each of the ascending `indices`."""
        wanted = Counter(indices)
        frame = None
        with self._stream() as stream:
            for index, frame in enumerate(frame for packet in self._packets(stream) for frame in packet.decode()):
                for _ in range(wanted.pop(index, 0)):
                    yield self._image(frame)
                if not wanted:
                    return
            if frame is None:
                raise InvalidRequest("it has no frames")
            for _ in wanted.elements():  # some codecs have packets that show no frame
                yield self._image(frame)

    def _image(self, frame: Any) -> Image.Image:
        check_size(frame.width, frame.height, self._max_pixels)
        return Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(round(frame.rotation / 90) * 90, expand=True)

    def _packets(self, stream: Any) -> Iterator[Any]:
        for packet in stream.container.demux(stream):
            if time.monotonic() > self._deadline:
                raise InvalidRequest("decoding it took too long; send a shorter or smaller video")
            yield packet

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        import av  # FFmpeg is large, and most models take no video

        # Decoders count their padding too, hence the margin; `check_size` is the exact limit.
        limit = {"max_pixels": str(min(2 * self._max_pixels + 65536, 2**31 - 1))}
        try:
            with av.open(io.BytesIO(self._data), "r", options=_OPTIONS | limit, metadata_errors="ignore") as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise InvalidRequest("its file has no video track that can be decoded")
                if (codec := stream.codec_context.name) not in _DECODERS:
                    raise InvalidRequest(f"its codec, {codec}, is not supported; use H.264, H.265, VP9 or AV1")
                stream.codec_context.options = limit
                yield stream
        except (av.FFmpegError, OSError):
            raise InvalidRequest("it is not a whole MP4, MOV, WebM, Matroska, AVI or GIF file") from None


def _frame_rate(stated: Fraction | None, frames: int, span: Fraction) -> Fraction:
    """The stated rate is exact where it is true; screen and browser recordings state none, or their clock's."""
    if not span:
        return stated or Fraction(1)
    measured = (frames - 1) / span
    return stated if stated and abs(stated - measured) < measured / 20 else measured
