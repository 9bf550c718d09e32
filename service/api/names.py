"""Lets a path name an experiment by its name, wherever it could have the id."""

import re
from urllib.parse import unquote

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from rungway.service.api import problems
from rungway.service.errors import Conflict
from rungway.service.store.views import Views
from rungway.wire import API

_PATHS = (
    re.compile(rf"({API}(?:/dashboard)?/experiments/)([^/]+)(.*)", re.DOTALL),
    re.compile(rf"({API}(?:/dashboard)?/trials/)([^/]+)(-[0-9]+(?:/.*)?)", re.DOTALL),
)
_WHOLE_ID = re.compile("[0-9a-f]{10}")


class NameMiddleware:
    """Replaces a name with the id of the newest experiment that has it."""

    def __init__(self, app: ASGIApp, views: Views) -> None:
        self._app = app
        self._views = views

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A name may hold a slash, which only the raw path tells from a separator.
        raw = scope.get("raw_path", b"").decode("latin-1")
        found = next(filter(None, (pattern.fullmatch(raw) for pattern in _PATHS)), None)
        if found and not _WHOLE_ID.fullmatch(name := unquote(found[2])):
            try:
                ids = await run_in_threadpool(self._views.ids_of, name)
                # Sent twice, the request would delete two experiments.
                if len(ids) > 1 and scope["method"] == "DELETE":
                    raise Conflict(f"{len(ids)} experiments are named {name!r}; give an id")
            except problems.EXPECTED as error:
                response = await problems.respond(Request(scope), error)
                return await response(scope, receive, send)
            if ids:
                scope["path"] = found[1] + ids[0] + unquote(found[3])
        return await self._app(scope, receive, send)
