"""Checks a request's token and size before anything reads its body."""

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rungway import caps
from rungway.service.api.problems import problem
from rungway.service.engine.engine import Engine
from rungway.wire import API

_OPEN = ("/healthz", "/openapi.json")
_WORKERS = f"{API}/workers/"


class Gate:
    """Closed by default: a route that is added later needs the user's token."""

    def __init__(self, app: ASGIApp, token: str, engine: Engine) -> None:
        self._app = app
        self._token = token.encode()
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN:
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        if refusal := self._refusal(path, headers.get("authorization", "")):
            return await problem(401, refusal)(scope, receive, send)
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

    def _refusal(self, path: str, authorization: str) -> str | None:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            return "send `Authorization: Bearer TOKEN`; the token is in the service's home"
        if path.startswith(_WORKERS):
            worker = path.removeprefix(_WORKERS).partition("/")[0]
            if not self._engine.authenticate(worker, token):
                return "this is not that worker's credential, or the worker was dismissed"
        elif not hmac.compare_digest(token.strip().encode(), self._token):
            return "this is not the service's token; check RUNGWAY_TOKEN"
        return None


def _body_limit(path: str) -> tuple[int, str]:
    if path == f"{API}/code":
        return caps.ARCHIVE_BYTES, f"the code is over {caps.CODE_BYTES // caps.MIB} MiB"
    if path.startswith(_WORKERS):
        return caps.SYNC_BYTES, f"a call is at most {caps.SYNC_BYTES // caps.MIB} MiB"
    kib = caps.SPEC_BYTES // caps.KIB
    return caps.SPEC_BYTES, f"a spec is at most {kib} KiB; pass data through `inputs`"
