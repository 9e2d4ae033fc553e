"""The postprocessor's logic: a plan for each job on the way in, and a stream for each choice on the way out."""

from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.postprocessor.stream import ReplyRules
from cleave.settings import Settings
from cleave.text.tokenizer import load_tokenizer
from cleave.v1.job_pb2 import Job


class Postprocessor:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._image_ids = _image_ids(settings, checkpoint.config.vocab_size) if settings.enable_mm_output else None
        self._tokenizer = load_tokenizer(checkpoint)

    def rules(self, job: Job) -> ReplyRules:
        return ReplyRules(job, self._tokenizer, self._image_ids)


def _image_ids(settings: Settings, vocab_size: int) -> range:
    if settings.image_token_ids is None:
        return range(0)
    first, last = map(int, settings.image_token_ids.split("-"))
    if not first <= last < vocab_size:
        raise StartupError(
            f"--image-token-ids {settings.image_token_ids} is not a range within the model's ids, 0-{vocab_size - 1}."
        )
    return range(first, last + 1)
