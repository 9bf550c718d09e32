"""A kept-alive connection to the service.

It uses `http.client` because workers and commands start often and call often: a fuller client
costs a quarter of a second to import, and several times as much per call.
"""

import contextlib
import http.client
import io
import json
import shutil
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any
from urllib.parse import urlsplit

from rungway.wire import API, Problem


class Unreachable(Exception):
    """The service gave no answer, or a 5xx. The call may or may not have taken effect."""


class ServiceUnavailable(Unreachable):
    """The service answered 503: it is waiting for its database or its storage, or is a standby."""


class Refused(Exception):
    """The service answered with a 4xx."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem["detail"])
        self.problem = problem
        self.status = problem["status"]


class _PlainConnection(http.client.HTTPConnection):
    """Sends a request's head and body as one packet, so that the service wakes once for it."""

    _unsent = b""

    def send(self, data: Any) -> None:
        self._unsent += data

    def getresponse(self) -> http.client.HTTPResponse:
        request, self._unsent = self._unsent, b""
        super().send(request)
        return super().getresponse()

    def close(self) -> None:
        self._unsent = b""
        super().close()


class _Body(io.RawIOBase):
    """An answer's body, which raises `Unreachable` if it is cut."""

    def __init__(
        self, response: http.client.HTTPResponse, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._response, self._guard = response, guard

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._guard():
            count = self._response.readinto(buffer)
            if not count and self._response.length:  # Reading in parts does not notice a cut.
                raise http.client.IncompleteRead(b"", self._response.length)
            return count


class HttpConnection:
    """A connection to a service and its standbys. It is not safe to share between threads."""

    def __init__(self, url: str, token: str, timeout: float = 120) -> None:
        """Connect on first use. `url` may list a service and its standbys, separated by commas."""
        self._urls = deque(url.split(","))
        self._timeout = timeout
        self._open_first_url()
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def _open_first_url(self) -> None:
        self.url = self._urls[0]
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else _PlainConnection
        self._http = kind(parts.netloc, timeout=self._timeout)
        self._root = parts.path.rstrip("/")

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        at_root: bool = False,
    ) -> Any:
        """Send bytes as they are and anything else as JSON. Only a JSON answer is parsed."""
        payload = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        return self._with_failover(
            lambda: self._request(method, path if at_root else API + path, payload, headers or {})
        )

    def download(self, path: str, into: IO[bytes]) -> None:
        """Write an answer's body into a file, replacing what the file held."""

        def from_the_start(body: IO[bytes]) -> None:
            into.seek(0)
            into.truncate()
            shutil.copyfileobj(body, into)

        self.stream(path, from_the_start)

    def stream(self, path: str, consume: Callable[[IO[bytes]], None]) -> None:
        """Give an answer's body to `consume` as it arrives. A standby's may follow a cut one."""

        def once() -> None:
            response = self._request("GET", API + path, None, {}, streams=True)
            try:
                consume(io.BufferedReader(_Body(response, self._guard)))
            except BaseException:
                self.close()
                raise
            with self._guard():
                response.read()

        self._with_failover(once)

    def lines(self, path: str) -> Iterator[str]:
        """Yield an answer's lines as they arrive."""
        response = self._with_failover(
            lambda: self._request("GET", API + path, None, {}, streams=True)
        )
        with self._guard():
            yield from (line.decode() for line in response)

    def _with_failover(self, request: Callable[[], Any]) -> Any:
        """Try each URL in turn. If all fail, prefer the error of a service that answered."""
        errors = []
        for _ in range(len(self._urls)):
            try:
                return request()
            except Unreachable as error:
                errors.append(error)
                self.close()
                self._urls.rotate(-1)
                self._open_first_url()
        raise max(errors, key=lambda error: isinstance(error, ServiceUnavailable))

    def close(self) -> None:
        self._http.close()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Close the connection on any error, and raise a network error as Unreachable."""
        try:
            yield
        except BaseException as error:
            self.close()  # After Ctrl-C too: half a request would corrupt the next one.
            if isinstance(error, OSError | http.client.HTTPException):
                raise Unreachable(f"no answer from {self.url}: {error}") from error
            raise

    def _request(
        self,
        method: str,
        path: str,
        payload: bytes | None,
        headers: dict[str, str],
        streams: bool = False,
    ) -> Any:
        with self._guard():
            self._http.request(method, self._root + path, payload, self._headers | headers)
            response = self._http.getresponse()
            if response.length is None and not response.chunked and not response.peek(1):
                raise http.client.IncompleteRead(b"")  # The answer was cut within its headers.
            if streams and response.status == 200:
                return response
            content = response.read()
        kind = response.getheader("Content-Type", "")
        if response.status < 300:
            return json.loads(content) if content and "json" in kind else content.decode()
        if response.status < 500 and "problem+json" in kind:
            raise Refused(json.loads(content))
        if response.status == 413:  # A proxy would refuse it again.
            detail = f"a proxy at {self.url} refuses requests this large; raise its limit on bodies"
            raise Refused(Problem(type="about:blank", title="Too large", status=413, detail=detail))
        if response.status == 503 and "problem+json" in kind:
            raise ServiceUnavailable(f"{self.url} answered: {json.loads(content)['detail']}")
        raise Unreachable(f"{self.url} answered {response.status}: {content[:300]!r}")


def address_towards(host: str | None) -> str:
    """Return this machine's address on the route to another."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])
