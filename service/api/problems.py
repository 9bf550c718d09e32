"""Turns every error into RFC 9457 problem details."""

import logging
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException

from rungway.common.archive import ArchiveError
from rungway.common.storage import StorageRefused, outage_cause
from rungway.service.errors import Refusal, Unavailable
from rungway.service.store.text import storable
from rungway.spec.errors import Fault, SpecError
from rungway.wire import FieldError, Problem

MEDIA_TYPE = "application/problem+json"
RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {
        "description": description,
        "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
    for status, description in [("4XX", "Refused; nothing changed"), ("5XX", "Try again")]
}

EXPECTED = (
    *(RequestValidationError, ValidationError, SpecError, ArchiveError),
    *(Refusal, HTTPException, DBAPIError, PoolTimeout, Unavailable, OSError),
)

_log = logging.getLogger(__name__)


def problem(status: int, detail: str, faults: Iterable[Fault] = ()) -> JSONResponse:
    title = HTTPStatus(status).phrase
    body = Problem(type="about:blank", title=title, status=status, detail=storable(detail))
    if errors := [FieldError(field=storable(f), message=storable(m)) for f, m in faults]:
        body["errors"] = errors
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(body, status, headers, media_type=MEDIA_TYPE)


async def respond(request: Request, error: Exception) -> JSONResponse:
    return response_to(error)


def response_to(error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError | ValidationError):
        found = error.errors()[:50]
        first = isinstance(error, RequestValidationError)  # FastAPI starts with "query" or so.
        error = SpecError(*(Fault(".".join(map(str, e["loc"][first:])), e["msg"]) for e in found))
    match error:
        case SpecError():
            return problem(422, str(error), error.faults)
        case ArchiveError():
            return problem(422, str(error), [Fault("code", str(error))])
        case Refusal():
            return problem(error.status, str(error))
        case HTTPException():
            response = problem(error.status_code, error.detail)
            response.headers.update(error.headers or {})
            return response
        case Unavailable():
            return problem(503, str(error))
        case DBAPIError():
            _log.error("the database failed: %s", error.orig)
            return problem(503, f"the database is not available: {error.orig}")
        case PoolTimeout():
            return problem(503, "the database is too busy; try again")
        case StorageRefused():
            return problem(424, str(error))
        case OSError() if cause := outage_cause(error):
            return problem(503, cause)
        case OSError():
            _log.error("a request failed", exc_info=error)
    return problem(500, "the service failed; its log has the cause")


def install(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, respond)
