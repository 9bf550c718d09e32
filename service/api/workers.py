"""Routes for workers. The gate admits only the credential of the worker in the path."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Response

from rungway.protocol import SyncAnswer, SyncRequest
from rungway.service.api.parameters import binary
from rungway.service.engine.engine import Engine
from rungway.service.errors import NotFound
from rungway.service.store.views import Views
from rungway.storage import Storage, code_key

_LONG_POLL_SECONDS = 1.0


class _Waiters:
    """Idle workers' calls, held open until their experiment has news."""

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
        """Safe to call from any thread."""
        if self._loop and experiment in self._waiting:
            self._loop.call_soon_threadsafe(self._set, experiment)

    def _set(self, experiment: str) -> None:
        for news in self._waiting.get(experiment, ()):
            news.set()


def routes(engine: Engine, views: Views, storage: Storage, database_is_local: bool) -> APIRouter:
    router = APIRouter(prefix="/workers", tags=["workers"])
    waiters = _Waiters()
    engine.on_work = waiters.wake
    # The engine takes one call at a time, and its waiters must not use up the readers' threads.
    writer = ThreadPoolExecutor(1, thread_name_prefix="sync")

    async def call(id: str, request: SyncRequest) -> SyncAnswer:
        # A commit to a local file takes less than the trip to another thread and back.
        if database_is_local and (answer := engine.sync_unless_busy(id, request)):
            return answer
        return await asyncio.get_running_loop().run_in_executor(writer, engine.sync, id, request)

    @router.post("/{id}/sync")
    async def sync(id: str, request: SyncRequest) -> SyncAnswer:
        """Report, renew the lease, and get the next jobs. An idle call waits a moment for one."""
        if request["updates"] or not request["wanted"]:
            return await call(id, request)
        with waiters.listen(engine.experiment_of(id)) as news:
            answer = await call(id, request)
            if not answer["jobs"] and not answer["retire"]:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), _LONG_POLL_SECONDS)
                answer = await call(id, request)
        return answer

    @router.post("/{id}/heartbeat", status_code=204)
    async def heartbeat(id: str) -> None:
        engine.heartbeat(id)

    @router.get("/{id}/code", response_class=Response, responses={200: binary("application/x-tar")})
    def get_code(id: str) -> Response:
        """The code of this worker's own experiment."""
        code = views.experiment(engine.experiment_of(id))["spec"].get("code")
        if code is None or not storage.exists(code_key(code)):
            raise NotFound("this experiment's code is not in the storage")
        return Response(storage.read(code_key(code)), media_type="application/x-tar")

    return router
