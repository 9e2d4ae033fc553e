"""The bytes behind a URL: `data:` always, http(s) from the hosts that the operator allows, and nothing else."""

import asyncio
import base64
import binascii
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote_to_bytes

import httpx

from cleave.errors import InvalidRequest, StartupError

MAX_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaFetcher:
    def __init__(self, allowed_hosts: Sequence[str], max_bytes: int) -> None:
        self._allowed = {_host_and_port(entry) for entry in allowed_hosts}
        self._max_bytes = max_bytes

    def fetch(self, url: str, deadline: float) -> bytes:
        """`deadline` is on the monotonic clock. No error repeats the URL, which may hold a key."""
        url = url.strip()
        if url[:5].lower() == "data:":
            return self._decode(url)
        # Only cancellation stops a server that drips its headers; the caller's thread may be running a loop already.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._download(url, deadline)).result()

    def _decode(self, url: str) -> bytes:
        header, comma, payload = url.partition(",")
        if not comma or not header.lower().endswith(";base64"):
            raise InvalidRequest("a data: URL must have the form data:TYPE;base64,DATA")
        digits = unquote_to_bytes(payload).translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        self._check_size(len(digits) * 3 // 4)
        try:
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except binascii.Error:
            raise InvalidRequest("its data: URL is not valid base64") from None

    async def _download(self, address: str, deadline: float) -> bytes:
        try:
            url = self._checked(httpx.URL(address))
            headers = {"Accept-Encoding": "identity", "User-Agent": "cleave"}
            async with (
                asyncio.timeout(deadline - time.monotonic()),
                httpx.AsyncClient(headers=headers, timeout=None) as client,
            ):
                for _ in range(MAX_REDIRECTS + 1):
                    async with client.stream("GET", url) as response:
                        if response.next_request is None:
                            return await self._body(response)
                        url = self._checked(response.next_request.url)
        except (httpx.InvalidURL, UnicodeError):
            raise InvalidRequest("its URL is malformed") from None
        except httpx.HTTPError as error:
            raise InvalidRequest(f"fetching it from {url.host} failed ({type(error).__name__})") from None
        except TimeoutError:
            raise InvalidRequest(f"fetching it from {url.host} took too long") from None
        raise InvalidRequest(f"its URL redirects more than {MAX_REDIRECTS} times")

    def _checked(self, url: httpx.URL) -> httpx.URL:
        if url.scheme not in _PORTS:
            raise InvalidRequest("its URL must begin with data:, http:// or https://")
        port = _PORTS[url.scheme] if url.port is None else url.port
        if not 0 < port < 65536:
            raise InvalidRequest("its URL is malformed")
        if not self._allowed & {(url.host, None), (url.host, port)}:
            raise InvalidRequest(
                f"the host {url.host[:255]!r} is not among this server's --allowed-media-domains; send a data: URL"
            )
        return url

    async def _body(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            raise InvalidRequest(f"{response.url.host} answered with status {response.status_code}")
        self._check_size(int(response.headers.get("Content-Length", 0)))
        body = bytearray()
        async for chunk in response.aiter_raw():  # raw: a small compressed body must not grow past the limit
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise InvalidRequest(f"it is larger than {self._max_bytes} bytes (--max-media-bytes)")


def _host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"any://{entry}")
        if url.host and url.raw_path == b"/" and not {"*", ",", "%"} & set(url.host):
            return url.host, url.port
    except httpx.InvalidURL:
        pass
    raise StartupError(f"--allowed-media-domains takes one host or host:port, such as example.com, not {entry!r}.")
