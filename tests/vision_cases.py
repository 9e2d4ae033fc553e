"""The chats that vision models are compared on, and what transformers made of them."""

import json
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tests.drawings import pattern, picture_part, video_part

EXPECTED = Path(__file__).parent / "reference" / "vision.json"
SAMPLES = 64
# Width and height of pictures whose token counts are compared under the publishers' own settings.
SIZES = [(1, 1), (13, 700), (42, 70), (512, 512), (640, 480), (1001, 333), (1080, 1920), (4032, 3024), (8000, 41)]


@dataclass(frozen=True)
class Clip:
    frames: list
    rate: int


def clip(width, height, length, rate):
    return Clip([pattern(width, height, seed) for seed in range(length)], rate)


def chat(case):
    """The parts of one user message: text, pictures and clips."""
    return {
        "text": lambda: ["What is the weather in Paris?"],
        # One to shrink, one to grow, and one whose windows and tiles do not come out even.
        "pictures": lambda: [pattern(333, 171, 1), "One, two", pattern(17, 40, 2), pattern(84, 140, 3), "three"],
        # No resizing; a short one has more frames taken than two a second, and a long one outlasts its own size.
        "videos": lambda: ["Hello", clip(84, 56, 7, 5), pattern(56, 56, 4), clip(56, 56, 37, 7), "today"],
        "resized video": lambda: [clip(100, 75, 4, 2), "Hello"],
    }[case]()


def cases(spelling):
    return ["text", "pictures"] if spelling.startswith("smolvlm") else ["text", "pictures", "videos", "resized video"]


def openai_messages(parts):
    def part(item):
        if isinstance(item, Clip):
            return video_part(item.frames, item.rate)
        return picture_part(item) if isinstance(item, Image.Image) else {"type": "text", "text": item}

    return [{"role": "user", "content": [part(item) for item in parts]}]


def sample(values):
    """SAMPLES of an array's values, spread over all its rows and columns."""
    flat = values.reshape(-1)
    return [float(flat[index * 1_000_003 % len(flat)]) for index in range(SAMPLES)]


def expected():
    return json.loads(EXPECTED.read_text())
