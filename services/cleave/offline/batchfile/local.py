"""Answers a batch file's lines with a model in this process, as the gateway would."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, closing, suppress
from random import Random, SystemRandom

from cleave.adapters.named import named_adapters, with_adapters
from cleave.checkpoint.source import open_checkpoint
from cleave.errors import CleaveError, InvalidRequest, ModelNotFound, Unavailable
from cleave.offline.batch import Task
from cleave.offline.batchfile.backend import Answer, Answering, Backend
from cleave.offline.batchfile.lines import Line
from cleave.offline.batchfile.routes import ROUTES, Pooling
from cleave.offline.pipeline import WHOLE_CALL, Pipeline
from cleave.protocol.bodies.prompts import PromptedBody
from cleave.protocol.replies.errors import respelled
from cleave.protocol.replies.pieces import pieces
from cleave.settings import NO_NAME, Settings
from cleave.v1.inference_pb2 import Delta, EmbedResponse, GenerateResponse, Usage

log = logging.getLogger(__name__)


class LocalBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings = with_adapters(settings)
        key, adapters = open_checkpoint(settings, weights=False, progress=True).key, named_adapters(settings)
        self._names = list(dict.fromkeys([*settings.model_names, *adapters]))
        self.model = repr((key, settings.quantization, sorted((name, each.digest) for name, each in adapters.items())))

    def load(self, answered: Collection[str]) -> None:
        self._pipeline = Pipeline(self._settings)
        self.concurrency = 2 * self._pipeline.batch_size

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[Answering]:
        with closing(self._pipeline):
            yield self._answer

    async def _answer(self, line: Line) -> Answer:
        request_id = uuid.uuid4().hex
        try:
            return Answer(200, request_id, b"".join(pieces(await self._reply(line, request_id))))
        except Unavailable:
            raise
        except CleaveError as error:
            return Answer.of_error(error, request_id)
        except Exception as error:
            log.exception("Line %d failed", line.number)
            return Answer.of_error(CleaveError(f"The request failed with {type(error).__name__}."), request_id)

    async def _reply(self, line: Line, request_id: str) -> object:
        route = ROUTES[line.url]
        body = route.body.parse(line.body)
        model = self._name(body.model or "")
        try:
            tasks = await asyncio.to_thread(self._prepare, line, body, pooling=isinstance(route, Pooling))
        except InvalidRequest as error:
            raise respelled(error, body.spellings()) from None
        usage = Usage(prompt_tokens=sum(len(task.token_ids) for task in tasks))
        fingerprint = self._pipeline.fingerprint(tasks[0])
        if isinstance(route, Pooling):
            pooled = EmbedResponse(id=request_id, model=model, usage=usage, system_fingerprint=fingerprint)
            pooled.embeddings.extend(await self._pipeline.pooled(tasks))
            return route.render(body, pooled)
        add, reply = route.gatherer(body, request_id)
        await self._generate(tasks, usage, lambda delta: add(GenerateResponse(model=model, deltas=[delta])))
        add(GenerateResponse(model=model, usage=usage, system_fingerprint=fingerprint))
        return reply()

    def _name(self, asked: str) -> str:
        if asked in self._names:
            return asked
        if asked in NO_NAME:
            return self._names[0]
        raise ModelNotFound(
            f"The model {asked[:200]!r} does not exist. This run has {', '.join(self._names)}. "
            "See --served-model-name and --lora-modules.",
            param="model",
        )

    def _prepare(self, line: Line, body: PromptedBody, *, pooling: bool) -> list[Task]:
        batch, request = self._pipeline.batch(), body.to_request()
        batch.add(request, pooling=pooling)
        if not pooling and not request.sampling.HasField("seed"):
            # By the line and not by its turn, so that a resumed run gives the same samples.
            seeds = SystemRandom() if self._settings.seed is None else Random(f"{self._settings.seed} {line.digest}")
            for own in batch.tasks[0].preparation.own:
                own.sampling.seed = seeds.getrandbits(62)
        return batch.tasks

    async def _generate(self, tasks: Sequence[Task], usage: Usage, add: Callable[[Delta], object]) -> None:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Delta | CleaveError]]()

        def listen(place: int, event: Delta | CleaveError) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, (place, event))

        n, unfinished = tasks[0].n, sum(task.n for task in tasks)
        with self._pipeline.running(tasks, listen):
            while unfinished:
                place, event = await events.get()
                if isinstance(event, CleaveError):
                    raise Unavailable(event.message) if place == WHOLE_CALL else event
                unfinished -= bool(event.finish_reason)
                usage.completion_tokens += len(event.token_ids)
                usage.reasoning_tokens += event.reasoning_tokens
                usage.cached_tokens += 0 if event.index % n else event.prompt.cached_tokens
                add(event)
