"""The client's connections to the service: opening them, reusing them, and retrying over them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from rungway.client.discovery import Endpoint, ServiceLocator
from rungway.common.http import HttpConnection, Unreachable
from rungway.common.retry import Backoff

_T = TypeVar("_T")


class Transport:
    """A pool of connections, which threads may share."""

    def __init__(self, locator: ServiceLocator, retry_seconds: float, timeout: float) -> None:
        self._locator = locator
        self._retry_seconds = retry_seconds
        self._timeout = timeout
        self._idle: list[tuple[Endpoint, HttpConnection]] = []

    @property
    def is_remote(self) -> bool:
        return self._locator.is_remote

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def retry(self, request: Callable[[Endpoint, HttpConnection], _T]) -> _T:
        """Run `request` on a pooled connection until it is answered or the time is up."""
        backoff = None
        while True:
            try:
                with self._locator.endpoint() as endpoint, self._borrow(endpoint) as connection:
                    return request(endpoint, connection)
            except Unreachable:
                backoff = backoff or self.new_backoff()
                if not backoff.wait():
                    raise

    def new_backoff(self) -> Backoff:
        """Start the retry time. Call it at the first failure, so that a slow call uses none up."""
        return Backoff(self._retry_seconds, first_delay=0.05, longest_delay=2)

    @contextlib.contextmanager
    def connect(self) -> Iterator[tuple[Endpoint, HttpConnection]]:
        """Open a connection outside the pool, for a stream or for a call that is tried once."""
        with self._locator.endpoint() as endpoint, contextlib.closing(self._open(endpoint)) as made:
            yield endpoint, made

    def _open(self, endpoint: Endpoint) -> HttpConnection:
        return HttpConnection(endpoint.url, endpoint.token, self._timeout)

    @contextlib.contextmanager
    def _borrow(self, endpoint: Endpoint) -> Iterator[HttpConnection]:
        try:
            former, connection = self._idle.pop()
        except IndexError:
            former, connection = endpoint, self._open(endpoint)
        if former != endpoint:
            connection.close()
            connection = self._open(endpoint)
        try:
            yield connection
        finally:
            if not endpoint.has_workers:  # That server stops when this call ends.
                connection.close()
            self._idle.append((endpoint, connection))
