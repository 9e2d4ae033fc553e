"""Pictures in a reply come from the operator's decoder service, in order, or the request fails."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cleave.errors import ImageDecoderFailed, StartupError
from cleave.gateway.images import check_image_decoder, with_images
from cleave.settings import Settings
from cleave.v1.inference_pb2 import GenerateResponse


class Decoder(ThreadingHTTPServer):
    """Names each picture by its tokens, unless `answer` is a status and a body to give instead."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/decode"
        self.requests = []
        self.answer = None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**request, "authorization": self.headers["Authorization"]})
        status, body = self.server.answer or (200, json.dumps({"url": url_of(request["token_ids"])}))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())


def url_of(token_ids):
    return f"https://pictures.example/{'-'.join(map(str, token_ids))}.png"


@pytest.fixture(scope="module")
def running_decoder():
    with Decoder() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def decoder(running_decoder):
    running_decoder.requests, running_decoder.answer = [], None
    return running_decoder


class Source:
    """A reply of a text, two pictures in one response, and another text."""

    closed = False

    async def responses(self):
        try:
            for parts in ([{"text": "a"}], [{"image": {"token_ids": ids}} for ids in ([1, 2], [3])], [{"text": "b"}]):
                yield GenerateResponse(id="request", model="model", deltas=[{"parts": parts}])
        finally:
            self.closed = True

    async def parts(self, **settings):
        responses = with_images(Settings(enable_mm_output=True, **settings), self.responses())
        return [part.text or part.image.url async for response in responses for part in response.deltas[0].parts]


async def test_each_run_is_decoded_in_order(decoder):
    parts = await Source().parts(image_decoder_url=decoder.url.replace("//", "//user:pass@"))
    assert parts == ["a", url_of([1, 2]), url_of([3]), "b"]
    shared = {"request_id": "request", "model": "model", "authorization": "Basic dXNlcjpwYXNz"}
    assert decoder.requests == [{**shared, "token_ids": [1, 2]}, {**shared, "token_ids": [3]}]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (500, '{"url": "x"}', "status 500"),
        (302, '{"url": "x"}', "status 302"),
        (200, "<html>", '"url"'),
        (200, "[]", '"url"'),
        (200, '{"url": ""}', '"url"'),
        (200, '{"url": null}', '"url"'),
        (200, '{"url": "\\ud800"}', '"url"'),
    ],
)
async def test_a_bad_answer_fails_the_request_and_stops_its_generation(decoder, status, body, cause):
    decoder.answer, source = (status, body), Source()
    with pytest.raises(ImageDecoderFailed, match=cause):
        await source.parts(image_decoder_url=decoder.url)
    assert source.closed


async def test_a_decoder_that_is_down_or_silent_fails_the_request():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}/"
        with pytest.raises(ImageDecoderFailed, match="could not be reached"):
            await Source().parts(image_decoder_url=url)
        port.listen()
        with pytest.raises(ImageDecoderFailed, match=r"did not answer within 0\.1 s"):
            await Source().parts(image_decoder_url=url, image_decoder_timeout=0.1)


async def test_a_picture_with_no_decoder_fails_the_request():
    with pytest.raises(ImageDecoderFailed, match="--image-decoder-url"):
        await Source().parts()


@pytest.mark.parametrize(
    ("enabled", "url", "cause"),
    [
        (False, "http://127.0.0.1/", "needs --enable-mm-output"),
        (True, "localhost:9000", "must begin with http"),
        (True, "http://127.0.0.1:port/", "is not a URL"),
    ],
)
def test_a_decoder_that_could_never_be_called_ends_start_up(enabled, url, cause):
    with pytest.raises(StartupError, match=cause):
        check_image_decoder(Settings(enable_mm_output=enabled, image_decoder_url=url))
