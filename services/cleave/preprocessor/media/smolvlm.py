"""SmolVLM (Idefics3): an image becomes square tiles, and one more tile that shows it whole."""

from collections.abc import Iterator, Sequence

from PIL import Image

from cleave.checkpoint.processor import image_config
from cleave.checkpoint.source import Checkpoint
from cleave.checkpoint.vision import vision_config
from cleave.migration.objects import ProcessorKwargs
from cleave.preprocessor.media.family import Layout, MediaProcessor, Placeholder, marker_id
from cleave.preprocessor.media.kwargs import for_images
from cleave.text.tokenizer import Tokenizer

_IMAGE, _BORDER = "<image>", "<fake_token_around_image>"
_LONGEST_EDGE = 4096


class SmolVLMProcessor(MediaProcessor):
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, given: ProcessorKwargs) -> None:
        config, vision = for_images(image_config(checkpoint), given), vision_config(checkpoint.config)
        self._tokenizer = tokenizer
        self._image_id = marker_id(tokenizer, _IMAGE)
        self._tile = vision.image_size
        self._tile_tokens = (self._tile // vision.patch_size // vision.merge) ** 2
        self._edge = min(config.size.longest_edge or 4 * self._tile, _LONGEST_EDGE)
        self._splits = config.do_image_splitting
        self._filter = Image.Resampling.LANCZOS if config.resample is None else config.resample

    def placeholders(self, token_ids: Sequence[int]) -> list[Placeholder]:
        return [Placeholder(at, at + 1) for at, token in enumerate(token_ids) if token == self._image_id]

    def image(self, image: Image.Image) -> Layout:
        scaled = _scaled(*image.size, self._edge)
        columns, rows = _grid(*scaled, self._tile) if self._splits else (1, 1)
        cells = [(row, column) for row in range(rows) for column in range(columns)] if rows * columns > 1 else []

        def tiles() -> Iterator[Image.Image]:
            side = self._tile
            whole = image.resize(scaled, self._filter).resize((columns * side, rows * side), self._filter)
            for row, column in cells:
                yield whole.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            yield whole.resize((side, side), self._filter)

        run = _IMAGE * self._tile_tokens
        text = "".join(
            f"{_BORDER}<row_{row + 1}_col_{column + 1}>{run}" + "\n" * (column == columns - 1) for row, column in cells
        )
        text += "\n" * bool(cells) + f"{_BORDER}<global-img>{run}{_BORDER}"
        token_ids = self._tokenizer.encode_continuation(text)
        return Layout(token_ids, [at for at, token in enumerate(token_ids) if token == self._image_id], tiles)


# Both functions keep the reference's floating-point steps: exact arithmetic rounds some sizes differently.


def _scaled(width: int, height: int, edge: int) -> tuple[int, int]:
    """The longer side becomes `edge`, and the shorter one even."""
    ratio = width / height
    short = int(edge / ratio if width >= height else edge * ratio)
    short = max(short + short % 2, 1)
    return (edge, short) if width >= height else (short, edge)


def _grid(width: int, height: int, tile: int) -> tuple[int, int]:
    """Columns and rows of tiles."""
    ratio = width / height
    along = -(-max(width, height) // tile)
    across = max(-(-int(along * tile / ratio if width >= height else along * tile * ratio) // tile), 1)
    return (along, across) if width >= height else (across, along)
