"""Replaces a prompt's placeholders with the tokens of its images and videos."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.source import Checkpoint
from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.migration.objects import MediaLimits, ProcessorKwargs, read_setting
from cleave.preprocessor.media.ernie import ErnieVLProcessor
from cleave.preprocessor.media.family import Layout, MediaProcessor, Placeholder
from cleave.preprocessor.media.fetch import MediaFetcher
from cleave.preprocessor.media.images import decode_image
from cleave.preprocessor.media.qwen import QwenVLProcessor
from cleave.preprocessor.media.smolvlm import SmolVLMProcessor
from cleave.preprocessor.media.video import Video
from cleave.settings import Settings
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Content
from cleave.v1.job_pb2 import Media
from cleave.v1.preprocessor_pb2 import Pixels

FETCH_SECONDS = 15  # for one URL, redirects included
REQUEST_SECONDS = 120  # for fetching and decoding all of a request's media
VIDEO_SHARE = 0.9  # of the context; the rest is left to the text and the reply

FAMILIES: dict[str, Callable[[Checkpoint, Tokenizer, ProcessorKwargs], MediaProcessor]] = {
    "idefics3": SmolVLMProcessor,
    "smolvlm": SmolVLMProcessor,
    "qwen2_5_vl": QwenVLProcessor,
    "ernie4_5_moe_vl": ErnieVLProcessor,
    "ernie4_5_vl_moe": ErnieVLProcessor,
}


@dataclass(frozen=True)
class Expanded:
    token_ids: list[int]
    media: list[Media]
    pixels: dict[bytes, Pixels]
    rotary_positions: list[int]  # [3, tokens] row by row; empty when each token's position is its index


class MediaExpander:
    """Thread-safe."""

    def __init__(self, settings: Settings, family: MediaProcessor, context: int) -> None:
        self._settings, self._family, self._context = settings, family, context
        self._limits = read_setting(MediaLimits, settings.limit_mm_per_prompt)
        self._fetcher = MediaFetcher(settings.allowed_media_domains, settings.max_media_bytes)

    def expand(self, token_ids: list[int], parts: Sequence[Content]) -> Expanded:
        """`parts` are the images and videos of the chat that `token_ids` renders, in order."""
        places = self._places(token_ids, parts)
        deadline = time.monotonic() + REQUEST_SECONDS
        length = len(token_ids) - sum(place.end - place.start for place in places)
        video_budget = int(self._context * VIDEO_SHARE) // max(sum(place.video for place in places), 1)
        expanded: list[int] = []
        media, pixels, grids, copied = [], {}, [], 0
        for number, (part, place) in enumerate(zip(parts, places, strict=True), 1):
            with _naming(number, place):
                layout = self._layout(part, video_budget, deadline)
                length += len(layout.token_ids)
                if length > self._context:
                    raise ContextLengthExceeded(
                        f"This model's maximum context length is {self._context} tokens. However, your messages have "
                        f"at least {length}, of which attachment {number} takes {len(layout.token_ids)}. "
                        "Send fewer or smaller images, or a shorter video.",
                        param="messages",
                    )
                digest, resized = _resize(layout, place.video)
            expanded += token_ids[copied : place.start]
            media.append(Media(digest=digest, rows=[len(expanded) + row for row in layout.rows]))
            pixels[digest] = resized
            if layout.offsets is not None:
                grids.append((len(expanded), layout.offsets))
            expanded += layout.token_ids
            copied = place.end
        expanded += token_ids[copied:]
        return Expanded(expanded, media, pixels, _rotary_positions(len(expanded), grids) if grids else [])

    def _places(self, token_ids: list[int], parts: Sequence[Content]) -> list[Placeholder]:
        if len(parts) > (limit := self._settings.max_media_items):
            raise InvalidRequest(
                f"The messages have {len(parts)} images and videos; the limit is {limit} (--max-media-items).",
                param="messages",
            )
        videos = [part.HasField("video_url") for part in parts]
        for kind, most in (("image", self._limits.image), ("video", self._limits.video)):
            if most is not None and (count := videos.count(kind == "video")) > most:
                raise InvalidRequest(
                    f"The messages have {count} {kind}(s); the limit is {most} (--limit-mm-per-prompt).",
                    param="messages",
                )
        if any(videos) and not self._family.takes_video:
            raise InvalidRequest("This model takes images, but no video.", param="messages")
        places = self._family.placeholders(token_ids)
        if (marked := [place.video for place in places]) != videos:
            raise InvalidRequest(
                f"The messages have {_tally(videos)}, but the chat template wrote placeholders for {_tally(marked)}, "
                "or in another order. A template may drop those outside user messages.",
                param="messages",
            )
        return places

    def _layout(self, part: Content, video_budget: int, deadline: float) -> Layout:
        if time.monotonic() > deadline:
            raise InvalidRequest(f"the attachments before it took more than {REQUEST_SECONDS} seconds to read")
        data = self._fetcher.fetch(part.image_url or part.video_url, min(deadline, time.monotonic() + FETCH_SECONDS))
        if part.HasField("video_url"):
            return self._family.video(Video(data, self._settings.max_media_pixels, deadline), video_budget)
        return self._family.image(decode_image(data, self._settings.max_media_pixels))


def media_expander(settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> MediaExpander | None:
    """None for a model that takes only text."""
    family = FAMILIES.get(checkpoint.config.model_type)
    given = read_setting(ProcessorKwargs, settings.mm_processor_kwargs)
    return MediaExpander(settings, family(checkpoint, tokenizer, given), checkpoint.max_model_len) if family else None


@contextmanager
def _naming(number: int, place: Placeholder) -> Iterator[None]:
    """Readers say what is wrong with "it"; this says which one it is."""
    try:
        yield
    except ContextLengthExceeded:
        raise
    except InvalidRequest as error:
        field = "video_url" if place.video else "image_url"
        raise InvalidRequest(
            f"Attachment {number} ({field}) cannot be used: {error.message}.", param="messages"
        ) from None


def _tally(videos: Sequence[bool]) -> str:
    return f"{len(videos) - sum(videos)} image(s) and {sum(videos)} video(s)"


def _resize(layout: Layout, video: bool) -> tuple[bytes, Pixels]:
    frames = [np.asarray(frame) for frame in layout.frames()]
    shape, data = [len(frames), *frames[0].shape], b"".join(frame.data for frame in frames)
    digest = hashlib.sha256(repr((shape, video)).encode())
    digest.update(data)
    if layout.offsets is not None:  # the same frames at another speed have other positions, and so other KV
        digest.update(layout.offsets.tobytes())
    return digest.digest(), Pixels(shape=shape, data=data, video=video)


def _rotary_positions(length: int, grids: Sequence[tuple[int, NDArray[np.int64]]]) -> list[int]:
    """Text counts up on all three axes, and after a grid goes on from that grid's largest position."""
    positions = np.tile(np.arange(length), (3, 1))
    for start, offsets in grids:
        end = start + offsets.shape[1]
        positions[:, start:end] = positions[0, start] + offsets
        positions[:, end:] += offsets.max() + 1 - offsets.shape[1]
    flat: list[int] = positions.ravel().tolist()
    return flat
