"""An answer that is sent in pieces."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send


class ClosingStream(StreamingResponse):
    """Releases what its content needs, also when the client leaves half way."""

    def __init__(
        self, content: Iterator[bytes], cleanup: contextlib.ExitStack, **more: Any
    ) -> None:
        super().__init__(content, **more)
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await run_in_threadpool(self._cleanup.close)
