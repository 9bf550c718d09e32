"""Serves the workers' `sync` route ahead of FastAPI, whose layers cost as much as a commit."""

import asyncio
import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rungway.common.protocol import SyncAnswer, SyncRequest
from rungway.service.api import problems
from rungway.service.api.sync_queue import SyncQueue
from rungway.service.engine.engine import Engine
from rungway.wire import API

PATH = f"{API}/workers/{{id}}/sync"
_PATTERN = re.compile(PATH.format(id="([^/]+)"))
_REQUEST = TypeAdapter(SyncRequest)
_LONG_POLL_SECONDS = 1.0
_BRIEF_JOB_SECONDS = 0.005


def _json(schema: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}}


OPERATION = {
    "operationId": "sync",
    "tags": ["workers"],
    "description": "Report, renew the lease, and get jobs. An idle call waits a moment for one.",
    "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}],
    "requestBody": {"required": True} | _json("SyncRequest"),
    "responses": {"200": {"description": "Stored"} | _json("SyncAnswer"), **problems.RESPONSES},
}


def _ends_a_brief_job(request: SyncRequest) -> bool:
    endings = (update["ending"] for update in request["updates"] if "ending" in update)
    return any(ending.get("seconds", 0) < _BRIEF_JOB_SECONDS for ending in endings)


class _Waiters:
    """Holds idle workers' calls open until their experiment has work."""

    def __init__(self) -> None:
        self._waiting: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def listen(self, experiment: str) -> Iterator[asyncio.Event]:
        self._loop = asyncio.get_running_loop()
        news = asyncio.Event()
        self._waiting[experiment].add(news)
        try:
            yield news
        finally:
            self._waiting[experiment].remove(news)
            if not self._waiting[experiment]:
                del self._waiting[experiment]

    def wake(self, experiment: str) -> None:
        """Wake the experiment's waiting calls. It is safe to call from any thread."""
        if self._loop and experiment in self._waiting:
            self._loop.call_soon_threadsafe(self._set, experiment)

    def _set(self, experiment: str) -> None:
        for news in self._waiting.get(experiment, ()):
            news.set()


class SyncRoute:
    def __init__(self, app: ASGIApp, engine: Engine, database_is_local: bool) -> None:
        self._app = app
        self._engine = engine
        self._database_is_local = database_is_local
        self._waiters = _Waiters()
        engine.transactions.on_work = self._waiters.wake
        self._queue = SyncQueue(engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = _PATTERN.fullmatch(scope["path"]) if scope.get("method") == "POST" else None
        if match is None:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            answer = await self._sync(match[1], _REQUEST.validate_json(await request.body()))
            response = Response(json.dumps(answer), media_type="application/json")
        except ClientDisconnect:
            return None
        except problems.EXPECTED as error:
            response = await problems.respond(request, error)
        return await response(scope, receive, send)

    async def _sync(self, worker: str, request: SyncRequest) -> SyncAnswer:
        if request["updates"] or not request["wanted"]:
            return self._engine.sync_if_quiet(worker, request) or await self._call(worker, request)
        with self._waiters.listen(self._engine.workers.require(worker).experiment) as news:
            answer = await self._call(worker, request)
            if not answer["jobs"] and not answer["retire"]:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), _LONG_POLL_SECONDS)
                answer = await self._call(worker, request)
        return answer

    async def _call(self, worker: str, request: SyncRequest) -> SyncAnswer:
        if self._engine.is_slow(worker, request):
            return await asyncio.to_thread(self._engine.sync, worker, request)
        # A commit to a local file usually takes less than the trip to another thread and back. But
        # on a busy disk it would hold up every route, so only brief jobs are spared the trip.
        is_inline = self._database_is_local and _ends_a_brief_job(request)
        if is_inline and (answer := self._engine.sync_unless_busy(worker, request)):
            return answer
        return await asyncio.wrap_future(self._queue.submit(worker, request))
