"""The store, the engine and the routes, served from a thread of this process."""

import socket
import threading
from types import TracebackType
from typing import Self

import uvicorn

from rungway.service.api.app import create_app
from rungway.service.engine.engine import Engine
from rungway.service.errors import StartupError
from rungway.service.settings import Settings
from rungway.service.store.database import Database
from rungway.service.store.ledger import Ledger
from rungway.storage import open_storage


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


class Server:
    """By itself it starts no workers, which suits a command that only reads or marks."""

    def __init__(self, settings: Settings, token: str, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            storage = open_storage(settings.storage_url)
        except (ImportError, ValueError) as error:
            raise StartupError(f"cannot use RUNGWAY_STORAGE_URL: {error}") from None
        self._database = Database(settings.database_url)
        self.engine = Engine(Ledger(self._database.writer), storage, settings.lease_seconds)
        self._release_workers()
        config = uvicorn.Config(
            create_app(self.engine, self._database, storage, token),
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

    def _release_workers(self) -> None:
        """Workers do not outlive their service, so their trials go back in the queue."""
        for worker in self.engine.worker_ids():
            self.engine.remove_worker(worker, "went down with the service", blame=False)

    def __enter__(self) -> Self:
        self._thread.start()  # The socket is listening already, so callers need not wait.
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()
        self._release_workers()
        self.engine.close()
        self._database.close()
