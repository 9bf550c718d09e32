"""Which service a command talks to: the one at RUNGWAY_URL, the home's, or one of its own."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from rungway.service.cli.client import Client
from rungway.service.errors import StartupError
from rungway.service.home import Home
from rungway.service.settings import Settings, read_settings

_PATIENCE_SECONDS = 120


def _remote(settings: Settings, url: str) -> Client:
    if not settings.token and not (settings.home / "token").exists():
        raise StartupError("RUNGWAY_URL is set, so set RUNGWAY_TOKEN to that service's token")
    return Client(url, settings.token or Home(settings.home).token())


def _tries(home: Home) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)
    raise StartupError(f"a process holds {home.folder}, but does not serve; see {home.log}")


@contextlib.contextmanager
def connect() -> Iterator[Client]:
    """For a short command. With no service, it serves itself from the home, with no workers."""
    settings = read_settings()
    if settings.url:
        yield _remote(settings, settings.url)
        return
    home = Home(settings.home)
    token = settings.token or home.token()
    for _ in _tries(home):
        if held := home.hold():
            from rungway.service.server import Server, listen

            with held, Server(settings, token, listen("127.0.0.1", 0)) as server:
                client = Client(server.url, token, has_workers=False)
                with contextlib.closing(client.connection):
                    yield client
            return
        if address := home.address():
            yield Client(address.url, token)
            return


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

    def connect(self) -> Client:
        settings, home = self._settings, self._home
        if home is None:
            return _remote(settings, settings.url or "")
        for _ in _tries(home):
            self._check_daemon(home)
            if self._daemon is None and (held := home.hold()):
                held.close()
                self._start_daemon(home)
            elif address := home.address():
                return Client(address.url, settings.token or home.token())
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
