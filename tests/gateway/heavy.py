"""Bodies of about 30 MB in the shapes that take most memory, and a way to send many at once."""

import collections
import contextlib
import http.client
import itertools
import re
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from cleave.v1 import inference_pb2 as api

SIZE = 30_000_000


def _completion(more):
    return "/v1/completions", b'{"prompt": "a", "max_tokens": 1, %s}' % more


def _chat(text):
    return "/v1/chat/completions", b'{"max_tokens": 1, "messages": [{"role": "user", "content": "%s"}]}' % text


def _keys(count, value):
    names = itertools.islice(itertools.product(string.ascii_letters, repeat=4), count)
    return ",".join(f'"{"".join(name)}":{value}' for name in names).encode()


BODIES = {
    "text": lambda: _chat(b"word " * (SIZE // 5)),
    "wide text": lambda: _chat("😀".encode() + b"a" * SIZE),  # Python then takes four bytes for each character
    "ignored text": lambda: _completion(b'"x": "%s"' % (b"a" * SIZE)),
    "token ids": lambda: ("/v1/completions", b'{"prompt": [%s1]}' % (b"12345, " * 3_999_000)),
    "strings": lambda: _completion(b'"x": [%s1]' % (b'"abcd",' * 999_000 + b"12345, " * 3_000_000)),
    "keys": lambda: _completion(b'"logits_processors_args": {%s}' % _keys(SIZE // 9, 0)),
    "fewer keys": lambda: _completion(
        b'"logits_processors_args": {%s, "x": [%s1]}' % (_keys(490_000, '"ab"'), b"12345, " * 3_400_000)
    ),
    "objects": lambda: _completion(b'"x": [%s1]' % (b'{"a":[%s1]},' % (b"1234.5, " * 29) * 120_000)),
    "broken": lambda: _completion(b'"x": ["%s", NaN]' % ("😀".encode() + b"a" * SIZE)),
}
MESSAGES = {
    "text": lambda: api.Request(prompts=[api.Prompt(text="word " * (SIZE // 5))]).SerializeToString(),
    "prompts": lambda: api.Request(prompts=[api.Prompt()]).SerializeToString() * (SIZE // 2),
    "token ids": lambda: api.Request(prompts=[api.Prompt(tokens=api.TokenIds(ids=[1] * SIZE))]).SerializeToString(),
}


def post(url, path, body, *, chunked=False, leave=False):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        pieces = (body[at : at + 2**20] for at in range(0, len(body), 2**20))
        connection.request("POST", path, pieces if chunked else body)
        return None if leave else connection.getresponse().status


def embed(address, message):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return channel.unary_unary("/cleave.v1.Inference/Embed").future(message).code().name


def growth(pid, send, times=24):
    """The MiB by which a process grows at its peak while `send` runs many times at once, and what those gave."""

    def mebibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak
    before = mebibytes("VmRSS")
    with ThreadPoolExecutor(times) as threads:
        results = collections.Counter(threads.map(lambda _: send(), range(times)))
    return mebibytes("VmHWM") - before, dict(results)
