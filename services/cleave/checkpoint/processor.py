"""What a vision model's processor files say: the preprocessor resizes by them, and the encoder normalizes by them."""

from PIL.Image import Resampling
from pydantic import PositiveFloat, PositiveInt

from cleave.checkpoint.files import Section, parse
from cleave.checkpoint.source import Checkpoint


class Size(Section):
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class ProcessorConfig(Section):
    """None stands for the family's default."""

    size: Size = Size()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    min_frames: PositiveInt | None = None
    max_frames: PositiveInt | None = None
    do_image_splitting: bool = True
    resample: Resampling | None = None
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


def image_config(checkpoint: Checkpoint) -> ProcessorConfig:
    return _read(checkpoint, "image_processor", "preprocessor_config.json") or ProcessorConfig()


def video_config(checkpoint: Checkpoint) -> ProcessorConfig | None:
    return _read(checkpoint, "video_processor", "video_preprocessor_config.json")


def _read(checkpoint: Checkpoint, section: str, name: str) -> ProcessorConfig | None:
    """Newer checkpoints nest what older ones keep in a file of its own."""
    if nested := (checkpoint.read_json("processor_config.json") or {}).get(section):
        return parse(ProcessorConfig, nested, "processor_config.json")
    fields = checkpoint.read_json(name)
    return None if fields is None else parse(ProcessorConfig, fields, name)
