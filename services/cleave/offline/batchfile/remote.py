"""Answers a batch file's lines through a cluster's HTTP API, and waits out what is no fault of a line's."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import aiohttp
import orjson

from cleave.errors import ModelNotFound, StartupError, Unavailable
from cleave.offline.batchfile.backend import Answer, Answering, Backend
from cleave.offline.batchfile.lines import Line
from cleave.settings import NO_NAME

log = logging.getLogger(__name__)

_FIRST_CONTACT_SECONDS = 30  # an address that has never answered is more likely wrong than away
_LONGEST_PAUSE = 5
_SERVER_FAULTS = 3  # in a row for one line, after which the fault is the line's answer
_WARN_EVERY = 60  # seconds


class _Reply(NamedTuple):
    status: int  # 0 when there was none
    json: dict[str, Any]
    problem: str = ""
    request_id: str = ""
    retry_after: float = 0

    @property
    def error(self) -> dict[str, Any]:
        """Empty unless the server itself has spoken, and not a proxy in front of it."""
        error = self.json.get("error")
        return error if isinstance(error, dict) else {}


class RemoteBackend(Backend):
    concurrency = 64

    def __init__(self, url: str, headers: dict[str, str], model: str, patience: float) -> None:
        """`model` is for the lines that name none. `patience` is the seconds that the server may be away."""
        self._url, self._headers, self._patience = url, headers, patience
        self._warned = -float(_WARN_EVERY)
        names = asyncio.run(self._models(with_default=not model))
        if model and model not in names:
            raise StartupError(f"{url} does not serve {model}. It has: {', '.join(names)}.")
        self._listed, self._served = names, set(names)
        # Named in each request, since the server's default is another while that model is away.
        self.model = model or names[0]

    def load(self, answered: Collection[str]) -> None:
        self._served.update(answered)

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[Answering]:
        async with self._session() as session:
            yield partial(self._answer, session)

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers=self._headers | {"Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        )

    async def _models(self, *, with_default: bool) -> list[str]:
        began = time.monotonic()
        async with self._session() as session:
            for attempt in count():
                early = with_default and await self._default_is_away(session)
                reply = await self._send(session, "/v1/models", None)
                listed = reply.json.get("data")
                if isinstance(listed, list) and listed:
                    if not early:
                        break
                    reply = reply._replace(problem="its default model is not ready, and no --model names another")
                elif listed == []:
                    reply = reply._replace(problem="it has no model yet")
                elif 0 < reply.status < 500 and reply.status != 429:
                    raise StartupError(f"{self._url}/v1/models lists no models: {reply.problem}. See --url.")
                patience = self._patience if reply.status else min(self._patience, _FIRST_CONTACT_SECONDS)
                await self._pause(reply, attempt, began + patience)
        return [str(card.get("id")) for card in reply.json["data"] if isinstance(card, dict)] or [""]

    async def _default_is_away(self, session: aiohttp.ClientSession) -> bool:
        """If so, the list of models may begin with another."""
        with suppress(StartupError):  # a proxy may let only /v1 through
            return (await self._send(session, "/health?model=", None)).status in (0, 503)
        return False

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> Answer:
        if (model := line.body.get("model") or "") in NO_NAME and model not in self._listed:
            model = self.model
        data, faults, attempt, since = orjson.dumps(line.body | {"model": model}), 0, 0, None
        while True:
            reply = await self._send(session, line.url, data)
            if reply.status == 200 and reply.json:
                self._served.add(str(model))
                break
            if reply.status == 413 and not reply.error:  # a proxy's own limit
                reply = reply._replace(json={"error": {"code": "request_too_large", "message": reply.problem}})
            faults += bool(reply.error) and reply.status >= 500 and reply.status != 503
            if faults == _SERVER_FAULTS or self._is_the_lines_fault(reply, str(model)):
                break
            # A server that sheds load is there, however long it does so.
            since = time.monotonic() if since is None or reply.status == 429 else since
            await self._pause(reply, attempt := attempt + 1, since + self._patience)
        return Answer(reply.status, reply.request_id, orjson.dumps(reply.json))

    def _is_the_lines_fault(self, reply: _Reply, model: str) -> bool:
        if reply.error.get("code") == ModelNotFound.code:
            return model not in self._served  # a restarted cluster's models come back one by one
        if reply.status == 503:
            return bool(reply.error.get("param"))  # it asks for what this cluster is not set up to do
        return bool(reply.error) and 400 <= reply.status < 500 and reply.status not in (408, 429)

    async def _send(self, session: aiohttp.ClientSession, path: str, data: bytes | None) -> _Reply:
        try:
            method = "GET" if data is None else "POST"
            async with session.request(method, self._url + path, data=data, allow_redirects=False) as response:
                content = await response.read()
        except aiohttp.InvalidURL:
            raise StartupError(f"--url: {self._url} is not an address.") from None
        except (aiohttp.ClientError, OSError) as error:
            return _Reply(0, {}, str(error) or type(error).__name__)
        fields, after = None, response.headers.get("retry-after", "")
        with suppress(orjson.JSONDecodeError):
            fields = orjson.loads(content)
        reply = _Reply(
            response.status,
            fields if isinstance(fields, dict) else {},
            request_id=response.headers.get("x-request-id", ""),
            retry_after=min(float(after), 60) if after.isdecimal() else 0,
        )
        said = str(reply.error.get("message") or response.reason).removesuffix(".")
        if response.status in (401, 403):
            raise StartupError(f"{self._url} refuses this client: {said}. See --api-key.")
        return reply._replace(problem=f"it answered {response.status}, {said}")

    async def _pause(self, reply: _Reply, attempt: int, deadline: float) -> None:
        now = time.monotonic()
        if now >= deadline and reply.status != 429:
            raise Unavailable(f"Gave up waiting for {self._url}: {reply.problem}.")
        if now - self._warned >= _WARN_EVERY:
            self._warned = now
            log.warning("Waiting for %s: %r", self._url, reply.problem)
        await asyncio.sleep(
            reply.retry_after + random.uniform(0.5, 1) * min(0.1 * 2 ** min(attempt, 9), _LONGEST_PAUSE)
        )
