"""Lays --mm-processor-kwargs over what a model's processor files say."""

from cleave.checkpoint.processor import ProcessorConfig
from cleave.migration.objects import ProcessorKwargs


def for_images(config: ProcessorConfig, given: ProcessorKwargs) -> ProcessorConfig:
    edges = given.size.model_dump(exclude_none=True)
    changes = {
        "size": config.size.model_copy(update=edges),
        "min_pixels": given.image_min_pixels or given.min_pixels or given.size.shortest_edge,
        "max_pixels": given.image_max_pixels or given.max_pixels or given.size.longest_edge,
        "do_image_splitting": given.do_image_splitting,
    }
    return config.model_copy(update={name: value for name, value in changes.items() if value is not None})


def for_videos(config: ProcessorConfig, given: ProcessorKwargs) -> ProcessorConfig:
    changes = {
        "min_pixels": given.video_min_pixels or given.min_pixels or given.size.shortest_edge,
        "max_pixels": given.video_max_pixels or given.max_pixels or given.size.longest_edge,
        "min_frames": given.min_frames,
        "max_frames": given.max_frames,
    }
    return config.model_copy(update={name: value for name, value in changes.items() if value is not None})
