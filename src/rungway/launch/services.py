"""Which service to talk to: the one at RUNGWAY_URL, the home's, or one of its own."""

import contextlib
import dataclasses
import subprocess
import sys
import time
from collections.abc import Iterator

from rungway.client import Client, Reach
from rungway.common.home import Home
from rungway.common.settings import read_settings, service_urls
from rungway.service.errors import StartupError

_PATIENCE_SECONDS = 120


def _tries(home: Home) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)
    raise StartupError(f"a process holds {home.folder}, but does not serve; see {home.log}")


class Finder:
    """Looks for the home's service at every call, since one may have come or gone."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        settings = read_settings()
        if token and not (token.strip().isascii() and token.strip().isprintable()):
            raise ValueError("a token is printable ASCII")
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
    def __call__(self) -> Iterator[Reach]:
        """With no service, it serves from the home for so long, with no workers."""
        settings = self._settings
        token = settings.token or Home(settings.home).token()
        if settings.url:
            yield Reach(settings.url, token)
            return
        home = Home(settings.home)
        for _ in _tries(home):
            if held := home.hold():
                from rungway.service.server import Server, listen

                with held, Server(settings, token, listen("127.0.0.1", 0)) as server:
                    yield Reach(server.url, token, has_workers=False)
                return
            if address := home.address():
                yield Reach(address.url, token)
                return


class BriefClient(Client):
    """For a command, which reports an outage at once."""

    def __init__(self, reach: Reach) -> None:
        super().__init__(reach.url, reach.token, patience=0)
        self.has_workers = reach.has_workers


@contextlib.contextmanager
def connect() -> Iterator[BriefClient]:
    with Finder()() as reach, BriefClient(reach) as client:
        yield client


class WorkingService:
    """A service with workers. It starts an embedded one if it must, and again if that dies."""

    def __init__(self) -> None:
        self._settings = read_settings()
        self._home = None if self._settings.url else Home(self._settings.home)
        self._attendance = self._home.attend() if self._home else None
        self._daemon: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_remote(self) -> bool:
        return self._home is None

    @property
    def will_start_workers(self) -> bool:
        """Whether they will have this process's environment, as no service runs yet."""
        return bool(self._home and not self._settings.ray_address and not self._home.address())

    @property
    def is_embedded(self) -> bool:
        address = self._home and self._home.address()
        return bool(address and address.embedded)

    def connect(self) -> Client:
        settings, home = self._settings, self._home
        if home is None:
            return Client(patience=0)
        for _ in _tries(home):
            self._check_daemon(home)
            if self._daemon is None and (held := home.hold()):
                held.close()
                self._start_daemon(home)
            elif address := home.address():
                return Client(address.url, settings.token or home.token(), patience=0)
        raise AssertionError("unreachable")

    def _start_daemon(self, home: Home) -> None:
        with home.log.open("ab") as log:
            self._log_start = log.tell()
            self._daemon = subprocess.Popen(
                [sys.executable, "-P", "-m", "rungway.service.daemon"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for this `run`; others may need the service.
            )

    def _check_daemon(self, home: Home) -> None:
        if self._daemon and (code := self._daemon.poll()) is not None:
            self._daemon = None
            if code == 1:
                with home.log.open("rb") as log:
                    log.seek(self._log_start)
                    cause = log.read()[-2000:].decode(errors="replace").strip()
                cause = cause or f"it could not log why; is the disk of {home.folder} full?"
                raise StartupError(f"the embedded service stopped: {cause}")

    def close(self) -> None:
        """The last `run` to leave waits until the embedded service and its workers are gone."""
        home = self._home
        if home is None or self._attendance is None:
            return
        self._attendance.close()
        attended = 0
        for _ in _tries(home):
            # The service looks too, and for that instant seems to attend; so look several times.
            attended = attended + 1 if home.is_attended() else 0
            address = home.address()
            if attended >= 3 or (address and not address.embedded):
                return
            is_own_alive = self._daemon is not None and self._daemon.poll() is None
            if not is_own_alive and (held := home.hold()):
                held.close()
                return
