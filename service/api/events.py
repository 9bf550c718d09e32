"""Streams an experiment's history and its changes of state as server-sent events."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import DBAPIError
from starlette.concurrency import run_in_threadpool

from rungway import wire
from rungway.common import size_limits
from rungway.service.api.parameters import Cursor
from rungway.service.api.passes import Credentials
from rungway.service.errors import NotFound
from rungway.service.health import HealthMonitor
from rungway.service.store.tables import trial_id
from rungway.service.store.views import Views

_MEDIA_TYPE = "text/event-stream"
_POLL_SECONDS = 0.25
# Proxies drop a silent connection, and by default httpx gives up on one after five seconds.
_KEEP_ALIVE_SECONDS = 1
_SHOWN = (
    *("params", "origin", "start_step", "stop_step", "step"),
    *("outcome", "metrics", "reason", "matches", "max_steps", "version", "name", "parameter"),
)


def _frame(experiment: str, row: Any) -> str:
    """Format a stored event for the stream, with only its public fields."""
    number, parent = row.data.get("trial"), row.data.get("parent")
    data = {} if number is None else {"trial_id": trial_id(experiment, number), "number": number}
    data |= {name: row.data[name] for name in _SHOWN if name in row.data}
    if parent is not None:
        data["parent"] = trial_id(experiment, parent)
    return f"id: {row.position}\nevent: {row.kind}\ndata: {json.dumps(data)}\n\n"


def routes(credentials: Credentials, views: Views, monitor: HealthMonitor) -> APIRouter:
    router = APIRouter(tags=["experiments"])

    async def frames(id: str, start: int, token: str) -> AsyncIterator[str]:
        told, spoke_at = None, time.monotonic()
        while not monitor.is_stopping and credentials.caller(token):
            state, rows = await run_in_threadpool(views.events, id, start, size_limits.PAGE_ITEMS)
            text = "".join(_frame(id, row) for row in rows if row.kind != "recalled")
            start, is_current = start + len(rows), len(rows) < size_limits.PAGE_ITEMS
            if is_current and state != told:
                text, told = f"{text}event: experiment\ndata: {json.dumps(state)}\n\n", state
            if text or time.monotonic() - spoke_at > _KEEP_ALIVE_SECONDS:
                spoke_at = time.monotonic()
                yield text or ":\n\n"
            if is_current and state["state"] in wire.ENDED:
                return
            await asyncio.sleep(_POLL_SECONDS if is_current else 0)

    @router.get(
        "/experiments/{id}/events",
        response_class=StreamingResponse,
        responses={200: {"content": {_MEDIA_TYPE: {"schema": {"type": "string"}}}}},
    )
    def stream_events(
        id: str,
        request: Request,
        cursor: Cursor = None,
        last_event_id: Annotated[int | None, Header(ge=0, lt=2**31 - 1)] = None,
    ) -> StreamingResponse:
        """Stream events after `Last-Event-ID`, or from `cursor` on, until the experiment ends."""
        views.events(id, 0, 0)  # An unknown experiment is refused before the stream begins.
        start = (cursor or 0) if last_event_id is None else last_event_id + 1
        token = request.headers["authorization"].partition(" ")[2].strip()

        async def until_cut() -> AsyncIterator[str]:
            with contextlib.suppress(NotFound, DBAPIError):  # Asking again gives the cause.
                async for text in frames(id, start, token):
                    yield text

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(until_cut(), headers=headers, media_type=_MEDIA_TYPE)

    return router
