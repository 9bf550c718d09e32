"""Waits to become the active service, while another holds the PostgreSQL database."""

import contextlib
import logging
import socket
import threading

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from rungway.common.settings import Settings
from rungway.service.api.problems import problem
from rungway.service.errors import DatabaseInUse, DatabaseUnreachable
from rungway.service.server import HttpThread, open_database
from rungway.service.store.database import Database

_log = logging.getLogger(__name__)


async def _answer(scope: Scope, receive: Receive, send: Send) -> None:
    asks_readiness = Request(scope).query_params.get("ready", "false").lower() not in ("false", "0")
    if scope["path"] == "/healthz" and not asks_readiness:
        return await JSONResponse({"status": "ok"})(scope, receive, send)
    return await problem(503, "this service is a standby")(scope, receive, send)


def become_active(
    settings: Settings,
    listener: socket.socket,
    stopping: threading.Event,
    waits_for_database: bool = False,
) -> Database | None:
    """Stand by until the database is free, and open it. Return None if stopped before that.

    A database that is out of reach at the start is an error, unless `waits_for_database` is set.
    """
    if not waits_for_database:
        with contextlib.suppress(DatabaseInUse):
            return open_database(settings)
    _log.warning("standing by, to take over when no other service holds the database")
    with contextlib.closing(HttpThread(_answer, listener.dup())):
        # The pause after an outage lets the service that was active take its lock back first.
        pause = 0.1
        while not stopping.wait(pause):
            try:
                return open_database(settings)
            except DatabaseInUse:
                pause = 0.1
            except DatabaseUnreachable:
                pause = 3
    return None
