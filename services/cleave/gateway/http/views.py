"""The routes that show the cluster to its operator: the metrics, the page, and the page's data."""

import asyncio
import time

from fastapi import Request, Response
from prometheus_client import generate_latest

from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.history import INTERVAL
from cleave.gateway.http.sending import json_response
from cleave.gateway.page.document import page_response
from cleave.gateway.timeline import Timeline
from cleave.protocol.status import cluster_member
from cleave.telemetry.metrics import CONTENT_TYPE, REGISTRIES, ClusterLoad


class Views:
    def __init__(self, dispatcher: Dispatcher, *, has_admin: bool) -> None:
        self._has_admin = has_admin
        self._dispatcher = dispatcher

    async def metrics(self) -> Response:
        cluster = ClusterLoad(await self._dispatcher.members())
        text = await asyncio.to_thread(lambda: generate_latest(REGISTRIES["gateway"]) + generate_latest(cluster))
        return Response(text, media_type=CONTENT_TYPE)

    async def page(self) -> Response:
        return page_response()

    async def overview(self, http: Request) -> Response:
        """Internal: only the page reads it, so it may change with any release."""
        dispatcher, caller = self._dispatcher, http.state.call.caller
        return json_response(
            {
                "time": time.time(),
                "ready": dispatcher.ready(),
                "models": [
                    {"name": model.id, "ready": dispatcher.ready(model.id), "generates": dispatcher.generates(model)}
                    for model in dispatcher.models()
                ],
                "members": list(map(cluster_member, await dispatcher.members())),
                "interval": INTERVAL,
                "samples": list(dispatcher.history.samples),
                "requests": list(map(_request, dispatcher.history.seen_by(caller))),
                "caller": caller.name,
                "admin": caller.admin,
                "has_admin": self._has_admin,
            }
        )


def _request(timeline: Timeline) -> dict[str, object]:
    return timeline.facts() | {"arrived": timeline.arrived, "steps": timeline.phases}
