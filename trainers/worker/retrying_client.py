"""Calls to the service that are repeated until they are answered."""

import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from rungway.common.http import HttpConnection, Refused, Unreachable, Waiting
from rungway.common.protocol import Launch
from rungway.common.storage import StorageUnavailable

_T = TypeVar("_T")

_PATIENCE_SECONDS = 900


class RetryingClient:
    """For one thread at a time."""

    def __init__(self, launch: Launch) -> None:
        self._connection = HttpConnection(
            launch["url"], launch["token"], launch["lease_seconds"] + 5
        )
        self._path = f"/workers/{launch['worker']}"

    def call(self, method: str, route: str, body: Any = None) -> Any:
        return _insist(lambda: self._connection.call(method, f"{self._path}/{route}", body))

    @property
    def url(self) -> str:
        """Of the service that answered last."""
        return self._connection.url

    def fetch_code(self) -> bytes:
        def download() -> bytes:
            buffer = io.BytesIO()
            try:
                self._connection.download(f"{self._path}/code", buffer)
            except Waiting as error:
                raise StorageUnavailable(str(error)) from None
            return buffer.getvalue()

        return _insist(download)


def _insist(call: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    delay = 0.02
    while True:
        try:
            return call()
        except Refused as refusal:
            abort(f"the service refused this worker: {refusal}")
        except Unreachable as error:
            if isinstance(error, Waiting):  # It knows of the trouble, and keeps this job open.
                deadline = time.monotonic() + _PATIENCE_SECONDS
            if time.monotonic() > deadline:
                abort(str(error))
            time.sleep(delay)
            delay = min(2 * delay, 1)


def abort(reason: str) -> NoReturn:
    """End as a lost worker. This may be a background thread; the slot clears up."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(3)
