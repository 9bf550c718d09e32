"""Serves the dashboard's files. They hold no data, so they need no token."""

import functools
import importlib.util
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from rungway.service.errors import NotFound

ASSETS = "/assets/"

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".html": "text/html",
}
_HEADERS = {
    # Plotly styles its charts inline. No other script can run, and nothing loads from elsewhere.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


@functools.cache
def _files() -> dict[str, Path]:
    """Map the names that may be served to their files, so that no request names a path."""
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
    plotly = importlib.util.find_spec("plotly")
    assert plotly and plotly.origin, "plotly is a dependency"
    return files | {"plotly.js": Path(plotly.origin).parent / "package_data/plotly.min.js"}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get(ASSETS + "{name:path}")
    def get_asset(name: str) -> FileResponse:
        if (path := _files().get(name)) is None or path.suffix not in _TYPES:
            raise NotFound("there is no such file")
        caching = {"Cache-Control": "max-age=86400" if name == "plotly.js" else "no-cache"}
        return FileResponse(path, headers=_HEADERS | caching, media_type=_TYPES[path.suffix])

    @router.get("/")
    def get_page() -> FileResponse:
        return get_asset("index.html")

    return router
