"""Calls to the service that are repeated until they are answered."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from rungway.common.http import HttpConnection, Refused, ServiceUnavailable, Unreachable
from rungway.common.protocol import Launch
from rungway.common.retry import Backoff
from rungway.common.storage import StorageUnavailable

_T = TypeVar("_T")

_RETRY_SECONDS = 900


class RetryingClient:
    """Calls a worker's routes, and retries until the service answers. It is not thread-safe."""

    def __init__(self, launch: Launch) -> None:
        self._connection = HttpConnection(
            launch["url"], launch["token"], launch["lease_seconds"] + 5
        )
        self._path = f"/workers/{launch['worker']}"

    def call(self, method: str, route: str, body: Any = None) -> Any:
        return _retry(lambda: self._connection.call(method, f"{self._path}/{route}", body))

    @property
    def url(self) -> str:
        """The URL of the service that answered last."""
        return self._connection.url

    def fetch_code(self) -> bytes:
        def download() -> bytes:
            buffer = io.BytesIO()
            try:
                self._connection.download(f"{self._path}/code", buffer)
            except ServiceUnavailable as error:
                raise StorageUnavailable(str(error)) from None
            return buffer.getvalue()

        return _retry(download)


def _retry(call: Callable[[], _T]) -> _T:
    backoff = Backoff(_RETRY_SECONDS, first_delay=0.02, longest_delay=1)
    while True:
        try:
            return call()
        except Refused as refusal:
            abort(f"the service refused this worker: {refusal}")
        except Unreachable as error:
            if isinstance(error, ServiceUnavailable):  # It is alive, and keeps this job open.
                backoff.reset_deadline()
            if not backoff.wait():
                abort(str(error))


def abort(reason: str) -> NoReturn:
    """Exit as a failed worker, from any thread. The slot cleans up."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(3)
