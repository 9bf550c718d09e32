"""The home folder: the lock that its service holds, that service's address, and its token."""

import contextlib
import fcntl
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from rungway.common.errors import StartupError


class ServiceAddress(NamedTuple):
    url: str
    pid: int
    embedded: bool  # started by a `run`, and stops when the last one ends


class Home:
    """A home folder. It uses the kernel's file locks, so a killed process leaves none behind."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot use {folder} as RUNGWAY_HOME: {error.strerror}") from None
        self.folder = folder
        self.log = folder / "service.log"
        self._address = folder / "service.json"

    def token(self) -> str:
        """Return the home's token, creating it on first use."""
        path = self.folder / "token"
        if not path.exists():
            self._write(path, secrets.token_urlsafe(32), replace=False)
        return path.read_text().strip()

    def hold(self) -> IO[bytes] | None:
        """Take the service lock until the result is closed. Return None if another holds it."""
        held = self._lock("service.lock", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if held:
            self.withdraw()
        return held

    def publish(self, address: ServiceAddress) -> None:
        """Record where the service listens, for clients to find."""
        self._write(self._address, json.dumps(address._asdict()), replace=True)

    def withdraw(self) -> None:
        """Remove the recorded address."""
        self._address.unlink(missing_ok=True)

    def address(self) -> ServiceAddress | None:
        try:
            return ServiceAddress(**json.loads(self._address.read_text()))
        except FileNotFoundError:
            return None

    def register_run(self) -> IO[bytes]:
        """Register a run that needs the embedded service, until the result is closed."""
        registration = self._lock("runs.lock", fcntl.LOCK_SH)
        assert registration
        return registration

    def has_runs(self) -> bool:
        """Return whether any run is registered."""
        alone = self._lock("runs.lock", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if alone:
            alone.close()
        return alone is None

    def _lock(self, name: str, how: int) -> IO[bytes] | None:
        file = (self.folder / name).open("ab")
        try:
            fcntl.flock(file, how)
        except BlockingIOError:
            file.close()
            return None
        return file

    def _write(self, path: Path, text: str, replace: bool) -> None:
        """Write a file atomically, readable by its owner alone."""
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as draft:
            draft.write(text)
            draft.flush()
            os.fsync(draft.fileno())
        if replace:
            os.replace(draft.name, path)
            return
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
        os.unlink(draft.name)
