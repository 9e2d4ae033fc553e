"""Has the operator's decoder service turn each run of image tokens in a reply into a URL."""

import asyncio
import logging
from contextlib import aclosing
from functools import cache
from ssl import SSLContext

import httpx
from pydantic import BaseModel, Field, ValidationError

from cleave.errors import ImageDecoderFailed, StartupError
from cleave.protocol.replies.reports import Responses
from cleave.settings import Settings
from cleave.v1.inference_pb2 import GenerateResponse, Image

log = logging.getLogger(__name__)


class _DecodedImage(BaseModel):
    url: str = Field(min_length=1)


def check_image_decoder(settings: Settings) -> None:
    """Refuses, at start-up, a decoder that could never be called."""
    if settings.image_decoder_url is None:
        return
    if not settings.enable_mm_output:
        raise StartupError("--image-decoder-url needs --enable-mm-output.")
    try:
        url = httpx.URL(settings.image_decoder_url)
    except httpx.InvalidURL as error:
        raise StartupError(f"--image-decoder-url is not a URL: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise StartupError("--image-decoder-url must begin with http:// or https:// and name a host.")


async def with_images(settings: Settings, responses: Responses) -> Responses:
    """Fills in every image's `url`. A response waits for its images, so the parts keep their order."""
    async with aclosing(responses):
        async for response in responses:
            for delta in response.deltas:
                for part in delta.parts:
                    if part.HasField("image"):
                        part.image.url = await _decode(settings, response, part.image)
            yield response


@cache
def _tls() -> SSLContext:
    # Loading the certificates takes long enough to stall every stream, so it is done once.
    return httpx.create_ssl_context()


async def _decode(settings: Settings, response: GenerateResponse, image: Image) -> str:
    if settings.image_decoder_url is None:
        raise _failure(response, "The reply has an image, but the server has no --image-decoder-url.")
    body = {"request_id": response.id, "model": response.model, "token_ids": list(image.token_ids)}
    # The messages go to the client, so they repeat neither the decoder's address nor its words.
    try:
        async with (
            asyncio.timeout(settings.image_decoder_timeout),
            httpx.AsyncClient(verify=_tls(), timeout=None, trust_env=False) as client,
        ):
            reply = await client.post(settings.image_decoder_url, json=body)
        return _DecodedImage.model_validate_json(reply.raise_for_status().content).url
    except TimeoutError:
        cause = f"did not answer within {settings.image_decoder_timeout:g} s"
    except httpx.HTTPStatusError as error:
        cause = f"answered with status {error.response.status_code}"
    except httpx.HTTPError as error:
        cause = f"could not be reached ({type(error).__name__})"
    except ValidationError:
        cause = 'did not answer with a JSON object that has a "url"'
    raise _failure(response, f"The image decoder {cause}.")


def _failure(response: GenerateResponse, message: str) -> ImageDecoderFailed:
    log.warning("%s: %s", response.id, message)
    return ImageDecoderFailed(message)
