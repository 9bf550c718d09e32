"""Serves the store, the engine and the routes from a thread of this process."""

import contextlib
import socket
import threading
from types import TracebackType
from typing import Self

import uvicorn
from starlette.routing import NoMatchFound
from starlette.types import ASGIApp

from rungway.common.errors import StartupError
from rungway.common.settings import Settings, storage_at
from rungway.service.api.app import create_app
from rungway.service.api.readers import Readers
from rungway.service.engine.engine import Engine
from rungway.service.errors import Unavailable
from rungway.service.health import HealthMonitor
from rungway.service.store.database import Database
from rungway.service.store.views import Views
from rungway.service.webhook import Webhook

_LEAST_IDLE_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpThread:
    """Serves an ASGI app from a thread, and closes its socket when it stops."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=[[listener]], daemon=True)
        self._thread.start()  # The socket is listening already, so callers need not wait.

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()


def open_database(settings: Settings) -> Database:
    return Database(settings.database_url, max(settings.lease_seconds, _LEAST_IDLE_SECONDS))


class Server:
    """The service without its allocator. It starts no workers, so a short command can use it."""

    def __init__(
        self,
        settings: Settings,
        token: str,
        listener: socket.socket,
        database: Database | None = None,
    ) -> None:
        self.url = url_of(listener)
        self.database = database or open_database(settings)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.database.close)
            storage = storage_at(settings.storage_url)
            self.engine = Engine(self.database, storage, settings.lease_seconds, settings.prices)
            cleanup.callback(self.engine.close)
            self.engine.release_attached_workers()
            self.engine.extend_leases()
            cleanup.callback(self._release_workers)
            self.monitor = HealthMonitor(self.engine, self.database.is_local)
            cleanup.callback(self.monitor.close)
            self.storage = storage
            self.views = Views(self.database, storage, self.engine.blocked_reason)
            readers = Readers(self.views, self.database.url, lambda: bool(self.engine.workers))
            cleanup.callback(readers.close)
            self._app = app = create_app(
                self.engine, self.database, self.views, readers, token, self.monitor
            )
            if settings.webhook_url:
                cleanup.callback(Webhook(settings.webhook_url, self.engine, self.views).close)
            cleanup.callback(HttpThread(app, listener).close)
            self._cleanup = cleanup.pop_all()

    def build_routes(self) -> None:
        """FastAPI would build them at their first use, and stop the event loop for a moment."""
        with contextlib.suppress(NoMatchFound):
            self._app.url_path_for("none")

    def _release_workers(self) -> None:
        with contextlib.suppress(Unavailable):  # The next start does it.
            self.engine.release_attached_workers()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.monitor.is_stopping = True
        self._cleanup.close()
