"""What every gRPC call passes: it gets an id, shows its key, is read within the budget, is answered, and is logged."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from cleave.errors import CleaveError, Overloaded, Unauthenticated, UnknownMethod
from cleave.gateway import pacing
from cleave.gateway.access import Access, Caller
from cleave.gateway.budget import SMALL_BODY, Budget, Reservation, no_room
from cleave.gateway.call import Call
from cleave.gateway.faults import fit_to_show
from cleave.gateway.grpc_receiver import MessageReceiver
from cleave.gateway.weights import malformed, weigh_message
from cleave.rpc.status import Context
from cleave.settings import Settings
from cleave.telemetry.tracing import CALLER
from cleave.v1 import inference_pb2 as api

Answer = Callable[[Any, Call], AsyncGenerator[Message, None]]

SERVICE = api.DESCRIPTOR.services_by_name["Inference"]
_FREE_METHODS = ("ListModels", "GetTokenizerInfo")
# Clients refuse trailers past 8 KiB, and percent-encoding triples a byte.
_MESSAGE_BYTES = 2000


class _Unread(Exception):
    """The client has stopped reading its reply, or its call has ended under the answer."""


class Calls:
    def __init__(self, settings: Settings, access: Access, budget: Budget) -> None:
        self._settings = settings
        self._access = access
        self._budget = budget
        self._receiver = MessageReceiver(settings)

    def knows(self, metadata: Mapping[str, str]) -> bool:
        with suppress(Unauthenticated):
            return bool(self._identify(metadata))
        return False

    async def serve(
        self, path: str, metadata: Mapping[str, str], answer: Answer | None, _: object, context: Context
    ) -> None:
        call, status = Call.begin(metadata.get("x-request-id", "")), grpc.StatusCode.CANCELLED
        CALLER.set(metadata.get("traceparent", ""))
        try:
            async with AsyncExitStack() as held:
                try:
                    call.caller, call.identified = self._identify(metadata), True
                    if answer is None:
                        raise UnknownMethod("There is no such method.")
                    method = SERVICE.methods_by_name[path.rpartition("/")[2]]
                    if method.name not in _FREE_METHODS:
                        self._access.charge(call.caller)
                    await self._answer(context, answer, await self._read(context, method.input_type, call, held), call)
                    status = grpc.StatusCode.OK
                except _Unread:
                    context.set_code(status)
                except Exception as fault:
                    if not context.done():  # or a write failed because the client has left
                        status = _fail(context, fit_to_show(fault, call.id), call)
        finally:
            call.log("gRPC", path, status.name, answered=status != grpc.StatusCode.CANCELLED)

    def _identify(self, metadata: Mapping[str, str]) -> Caller:
        return self._access.identify(metadata.get("authorization", "").encode(errors="replace"))

    async def _read(self, context: Context, kind: Descriptor, call: Call, held: AsyncExitStack) -> Message:
        caller = call.caller.name
        pacing.watch(call)
        try:
            with Reservation(self._budget.uploads, caller, self._settings.max_body_bytes) as upload:
                data = await self._receiver.receive(context, upload)
                upload.restart(len(data))
                call.size = len(data)
                if len(data) > SMALL_BODY:
                    if not upload.take(len(data)):
                        raise no_room()
                    weight = await asyncio.to_thread(weigh_message, data, kind)
                    await (await held.enter_async_context(self._budget.parsed(caller, weight))).grow(weight)
                await pacing.give_way_on_loop(len(data))
                return GetMessageClass(kind).FromString(data)
        except grpc.aio.BaseError:
            raise _Unread from None
        except DecodeError:
            raise malformed(kind) from None
        finally:
            call.upload_seconds = time.monotonic() - call.began

    async def _answer(self, context: Context, answer: Answer, request: Message, call: Call) -> None:
        # Headers wait for the first message: a client retries by itself only a call that has had none.
        headers = [("x-request-id", call.public_id)]
        async with aclosing(answer(request, call)) as responses:
            async for response in responses:
                try:
                    async with asyncio.timeout(self._settings.send_timeout):
                        if headers:
                            await context.send_initial_metadata((headers.pop(),))
                        await context.write(response.SerializeToString())
                except (TimeoutError, grpc.aio.BaseError):
                    raise _Unread from None


def _fail(context: Context, error: CleaveError, call: Call) -> grpc.StatusCode:
    call.outcome = error.code
    trailers = [("error-code", error.code)]
    if error.param:
        trailers.append(("error-param", error.param[:200].encode("unicode_escape").decode()))
    if isinstance(error, Overloaded):
        trailers.append(("retry-after", str(error.retry_after)))
    if call.given_id:
        trailers.append(("x-request-id", call.given_id))
    context.set_code(error.grpc_code)
    context.set_details(error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(tuple(trailers))
    return error.grpc_code
