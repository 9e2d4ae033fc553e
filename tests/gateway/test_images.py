"""Images in a reply come from the operator's decoder service, in order, or the request fails."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import grpc
import openai
import pytest
from tokenizers import Tokenizer

from cleave.errors import ImageDecoderFailed, StartupError
from cleave.gateway.images import check_image_decoder, with_images
from cleave.settings import Settings
from cleave.v1.inference_pb2 import GenerateResponse, Request
from cleave.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import Cluster
from tests.tokenizers import write_sentencepiece_style

IMAGE_IDS = range(504, 512)


class Decoder(ThreadingHTTPServer):
    """Names each image by its tokens, unless `answer` is a status and a body to give instead."""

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
    """A reply of a text, two images in one response, and another text."""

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


async def test_a_image_with_no_decoder_fails_the_request():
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("painter"), tokenizer=write_sentencepiece_style)


@pytest.fixture(scope="module")
def reference(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def painter(folder, running_decoder):
    ids = f"{IMAGE_IDS[0]}-{IMAGE_IDS[-1]}"
    flags = ("--enable-mm-output", "--image-token-ids", ids, "--image-decoder-url", running_decoder.url)
    with Cluster(*flags, model=folder) as cluster:
        yield cluster


@pytest.fixture
def chat(painter, reference):
    """A request whose biases leave the random model a few words and the image tokens to choose from."""
    words = reference.encode("the dog and the fox, one reply", add_special_tokens=False).ids
    return {
        "model": painter.model,
        "messages": [{"role": "user", "content": "Draw."}],
        "logit_bias": {str(token_id): 100 for token_id in (*words, *IMAGE_IDS)},
        "temperature": 2,
        "seed": 1,
        "max_tokens": 40,
        "extra_body": {"return_token_ids": True},
    }


def test_a_cluster_returns_texts_and_images_in_order_whole_and_streamed(painter, reference, decoder, chat):
    message = painter.client.chat.completions.create(**chat).choices[0].message
    runs = [(image, list(ids)) for image, ids in groupby(message.completion_token_ids, IMAGE_IDS.__contains__)]
    expected = [
        {"type": "image", "url": url_of(ids)} if image else {"type": "text", "text": reference.decode(ids)}
        for image, ids in runs
        if image or reference.decode(ids)
    ]
    texts = [part["text"] for part in expected if part["type"] == "text"]
    assert len(set(texts)) > 2 and len(expected) - len(texts) > 2
    assert (message.multimodal_content, message.content) == (expected, "".join(texts))
    assert [request["token_ids"] for request in decoder.requests] == [ids for image, ids in runs if image]

    # The SDK's own helper adds the stream's parts up.
    with painter.client.chat.completions.stream(**chat) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices[0].message.multimodal_content
    assert [part.get("text") or part["url"] for part in streamed] == [p.get("text") or p["url"] for p in expected]


def test_a_cluster_fails_the_request_when_the_decoder_fails(painter, decoder, chat):
    decoder.answer = (500, "out of memory")
    with pytest.raises(openai.APIStatusError) as whole:
        painter.client.chat.completions.create(**chat)
    assert (whole.value.status_code, whole.value.code) == (502, "image_decoder_failed")
    with pytest.raises(openai.APIError) as streamed:
        list(painter.client.chat.completions.create(**chat, stream=True))
    assert streamed.value.code == "image_decoder_failed"

    request = Request(prompts=[{"text": "Draw."}], sampling={"max_tokens": 3, "logit_bias": {IMAGE_IDS[0]: 100}})
    with grpc.insecure_channel(painter.grpc_address) as channel, pytest.raises(grpc.RpcError) as called:
        list(InferenceStub(channel).Generate(request))
    assert (called.value.code(), "status 500" in called.value.details()) == (grpc.StatusCode.UNAVAILABLE, True)
    painter.wait_idle()
