"""The routes that load and unload LoRA adapters."""

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from cleave.errors import Forbidden
from cleave.gateway.adapters import AdapterChanges
from cleave.gateway.http.openapi import Operation
from cleave.gateway.http.reading import read_body
from cleave.protocol.adapters import LoadAdapterBody, UnloadAdapterBody


class AdapterRoutes:
    """They answer in vLLM's words."""

    def __init__(self, changes: AdapterChanges) -> None:
        self._changes = changes
        self.operations = [
            Operation("/v1/load_lora_adapter", self.load_lora_adapter, str, LoadAdapterBody),
            Operation("/v1/unload_lora_adapter", self.unload_lora_adapter, str, UnloadAdapterBody),
        ]

    async def load_lora_adapter(self, http: Request) -> Response:
        """Serves a PEFT adapter under a name. It takes an admin key."""
        _require_admin(http)
        body = await read_body(http, LoadAdapterBody, lambda body: body)
        base, in_place = body.base_model_name or "", bool(body.load_inplace)
        await self._changes.load(body.lora_name, body.lora_path, base, in_place=in_place)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, http: Request) -> Response:
        """Takes an adapter's name away, and lets its running requests end. It takes an admin key."""
        _require_admin(http)
        body = await read_body(http, UnloadAdapterBody, lambda body: body)
        await self._changes.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _require_admin(http: Request) -> None:
    if not http.state.call.caller.admin:
        raise Forbidden("Adapters are loaded and unloaded only with a key that the server has as --admin-api-key.")
