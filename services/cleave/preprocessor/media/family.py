"""What the expander asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cleave.errors import InvalidRequest, StartupError
from cleave.preprocessor.media.video import Video
from cleave.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Placeholder:
    """The tokens [start, end) that the chat template wrote for one image or video."""

    start: int
    end: int
    video: bool = False


@dataclass(frozen=True)
class Layout:
    """How one image or video enters the prompt. It is known before any resizing, which `frames` then does."""

    token_ids: list[int]
    rows: Sequence[int]  # those of `token_ids` that take the encoder's outputs
    frames: Callable[[], Iterator[Image.Image]]  # frames or tiles, all of one size
    offsets: NDArray[np.int64] | None = None  # [3, tokens] rotary positions, counted from the first token's


class MediaProcessor(ABC):
    takes_video = False

    @abstractmethod
    def placeholders(self, token_ids: Sequence[int]) -> list[Placeholder]: ...

    @abstractmethod
    def image(self, image: Image.Image) -> Layout: ...

    def video(self, video: Video, budget: int) -> Layout:
        """Frames shrink, as far as the family allows, to fit in `budget` tokens."""
        raise InvalidRequest("this model takes no video")


def marker_id(tokenizer: Tokenizer, text: str) -> int:
    token_id = tokenizer.token_id(text)
    if token_id is None:
        raise StartupError(f"The model's tokenizer has no {text} token, which its images need.")
    return token_id
