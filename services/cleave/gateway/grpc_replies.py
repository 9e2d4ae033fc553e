"""The dispatcher's responses, as the public gRPC API sends them."""

from collections.abc import AsyncGenerator

from cleave.gateway.images import with_images
from cleave.settings import Settings
from cleave.v1.inference_pb2 import GenerateResponse

Responses = AsyncGenerator[GenerateResponse, None]


def public_responses(settings: Settings, responses: Responses) -> Responses:
    return with_images(settings, responses) if settings.enable_mm_output else responses
