"""The dispatcher's responses, as the public gRPC API sends them."""

from cleave.gateway.images import with_images
from cleave.protocol.replies.reports import Responses, in_portions
from cleave.settings import Settings
from cleave.v1.inference_pb2 import Request


def public_responses(settings: Settings, request: Request, responses: Responses) -> Responses:
    responses = in_portions(request, responses, repeat_reports=True)
    return with_images(settings, responses) if settings.enable_mm_output else responses
