"""Finding the service: at the given URL, at RUNGWAY_URL, or in the home folder."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from rungway.common.errors import StartupError
from rungway.common.home import Home
from rungway.common.retry import Backoff
from rungway.common.settings import read_settings, service_urls

_STARTUP_SECONDS = 120


class Endpoint(NamedTuple):
    """Where a service answers, and the token to call it with."""

    url: str
    token: str
    has_workers: bool = True
    """False if no service was running, and this process serves the home folder to itself."""


def poll_home(home: Home) -> Iterator[None]:
    """Yield once for each look at a home whose service is starting or stopping.

    It never ends by itself: if the caller does not leave the loop in time, it raises StartupError.
    """
    backoff = Backoff(_STARTUP_SECONDS, first_delay=0.02, longest_delay=0.02)
    yield
    while backoff.wait():
        yield
    raise StartupError(f"a process has locked {home.folder}, but is not serving; see {home.log}")


class ServiceLocator:
    """Finds the service anew for every call, since the home's may have started or stopped."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        settings = read_settings()
        if token and not (token.strip().isascii() and token.strip().isprintable()):
            raise ValueError("a token must be printable ASCII")
        self._settings = dataclasses.replace(
            settings,
            url=service_urls(url, "url") if url else settings.url,
            token=token.strip() if token else settings.token,
        )
        self.is_remote = self._settings.url is not None
        if self.is_remote and not self._settings.token and not (settings.home / "token").exists():
            given = "a url was given, so give `token` or" if url else "RUNGWAY_URL is set, so"
            raise StartupError(f"{given} set RUNGWAY_TOKEN to that service's token")

    @contextlib.contextmanager
    def endpoint(self) -> Iterator[Endpoint]:
        """Yield the service's endpoint. If none runs, serve the home meanwhile, without workers."""
        settings = self._settings
        token = settings.token or Home(settings.home).token()
        if settings.url:
            yield Endpoint(settings.url, token)
            return
        home = Home(settings.home)
        for _ in poll_home(home):
            if lock := home.hold():
                from rungway.service.server import Server, listen

                with lock, Server(settings, token, listen("127.0.0.1", 0)) as server:
                    yield Endpoint(server.url, token, has_workers=False)
                return
            if address := home.address():
                yield Endpoint(address.url, token)
                return
