"""Parameters and bodies that several routes take."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request
from pydantic import BaseModel, ConfigDict
from starlette.concurrency import run_in_threadpool

from rungway.common import size_limits
from rungway.service.engine.tokens import Principal
from rungway.spec.document import read_document

Limit = Annotated[int, Query(ge=1, le=size_limits.PAGE_ITEMS)]
Cursor = Annotated[
    int | None, Query(ge=0, lt=2**31, description="The `next` of the page before this one")
]


class StrictBody(BaseModel):
    """A JSON body that has no other keys, and whose values are not converted."""

    model_config = ConfigDict(extra="forbid", strict=True)


async def _document(request: Request) -> dict[str, Any]:
    is_json = "json" in request.headers.get("content-type", "")
    return await run_in_threadpool(read_document, await request.body(), is_json=is_json)


Document = Annotated[dict[str, Any], Depends(_document)]


async def _caller(request: Request) -> Principal:
    caller: Principal = request.scope["user"]  # `AuthMiddleware` put it there.
    return caller


Authenticated = Annotated[Principal, Depends(_caller)]


def document_body(schema: str) -> dict[str, Any]:
    """Describe to OpenAPI a body that is read as a `Document`."""
    content = {"schema": {"$ref": f"#/components/schemas/{schema}"}}
    kinds = {"application/json": content, "application/yaml": content}
    return {"requestBody": {"required": True, "content": kinds}}


def binary(*media_types: str) -> dict[str, Any]:
    return {
        "content": {
            kind: {"schema": {"type": "string", "format": "binary"}} for kind in media_types
        }
    }
