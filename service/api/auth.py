"""Checks a request's token and size before anything reads its body."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rungway.common import size_limits
from rungway.service.api.passes import Credentials
from rungway.service.api.problems import problem
from rungway.service.dashboard.pages import ASSETS
from rungway.service.engine.engine import Engine
from rungway.wire import API

_OPEN = ("/", "/healthz", "/openapi.json")
_CHANGE_NOTHING = (f"{API}/plans", f"{API}/passes")
_WORKERS = f"{API}/workers/"


class AuthMiddleware:
    """Requires a token on every path that is not listed as open, and so on any new route."""

    def __init__(
        self,
        app: ASGIApp,
        credentials: Credentials,
        engine: Engine,
        is_still_active: Callable[[], bool],
    ) -> None:
        """`is_still_active` says whether a recent probe showed that this service is active."""
        self._is_still_active = is_still_active
        self._app = app
        self._credentials = credentials
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] == "lifespan"
            or scope["path"] in _OPEN
            or scope["path"].startswith(ASSETS)
        ):
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        if refusal := self._refusal(scope, headers.get("authorization", "")):
            return await refusal(scope, receive, send)
        most, too_large = _body_limit(path)
        if int(headers.get("content-length", 0)) > most:
            return await problem(413, too_large)(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > most:
                raise HTTPException(413, too_large)
            return message

        return await self._app(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope, authorization: str) -> Response | None:
        path, (scheme, _, token) = scope["path"], authorization.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            return problem(
                401, "send `Authorization: Bearer TOKEN`; the token is in the service's home"
            )
        if path.startswith(_WORKERS):
            return self._refusal_of_worker(path.removeprefix(_WORKERS).partition("/")[0], token)
        caller = scope["user"] = self._credentials.caller(token)
        if caller is None:
            return problem(
                401, "this is not the service's token, or it was revoked; check RUNGWAY_TOKEN"
            )
        if path.startswith(f"{API}/tokens") and not self._credentials.is_own_token(token):
            return problem(403, "only the service's own token may see, make or revoke tokens")
        if (
            caller.read_only
            and scope["method"] not in ("GET", "HEAD")
            and path not in _CHANGE_NOTHING
        ):
            return problem(403, f"the token {caller.name!r} is read-only")
        return None

    def _refusal_of_worker(self, worker: str, token: str) -> Response | None:
        # A standby may have taken over. Its workers must be sent on, and not told to quit.
        if self._engine.outage:
            return problem(503, "the database is not available")
        if self._engine.workers.authenticate(worker, token):
            return None
        if not self._is_still_active():
            return problem(503, "this service may no longer be the active one")
        return problem(401, "this is not that worker's credential, or the worker was dismissed")


def _body_limit(path: str) -> tuple[int, str]:
    if path in (f"{API}/code", f"{API}/dashboard/code"):
        return (
            size_limits.ARCHIVE_BYTES,
            f"the code is over {size_limits.CODE_BYTES // size_limits.MIB} MiB",
        )
    if path.startswith(_WORKERS) or path.endswith("/records"):
        return (
            size_limits.SYNC_BYTES,
            f"a call is at most {size_limits.SYNC_BYTES // size_limits.MIB} MiB",
        )
    kib = size_limits.SPEC_BYTES // size_limits.KIB
    return size_limits.SPEC_BYTES, f"a spec is at most {kib} KiB; pass data through `inputs`"
