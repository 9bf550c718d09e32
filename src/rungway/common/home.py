"""The home folder: the lock that its service holds, that service's address, and its token."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, NamedTuple

from rungway.common.errors import StartupError

_CLAIM_SECONDS = 30


class ServiceAddress(NamedTuple):
    url: str
    pid: int
    embedded: bool  # started by a `run`, and stops when the last one ends
    job: str | None = None  # the SLURM job that it runs in


class Home:
    """A home folder. A killed process leaves no lock behind, and its claim lapses by itself."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot use {folder} as RUNGWAY_HOME: {error.strerror}") from None
        self.folder = folder
        self.log = folder / "service.log"
        self._address = folder / "service.json"
        self._holder = folder / "service.host"

    def token(self) -> str:
        """Return the home's token, creating it on first use."""
        path = self.folder / "token"
        if not path.exists():
            self._write(path, secrets.token_urlsafe(32), replace=False)
        return path.read_text().strip()

    def hold(self) -> contextlib.ExitStack | None:
        """Take the service lock until the result is closed. Return None if another holds it."""
        with contextlib.ExitStack() as held:
            if not (lock := self._lock("service.lock", fcntl.LOCK_EX | fcntl.LOCK_NB)):
                return None
            held.enter_context(lock)
            if not self._claim(held):
                return None
            self.withdraw()
            return held.pop_all()

    def other_host(self) -> str | None:
        """Return the machine that holds this home, unless that is this one or none does."""
        with contextlib.suppress(FileNotFoundError), self._holder.open() as file:
            is_alive = time.time() - os.fstat(file.fileno()).st_mtime < _CLAIM_SECONDS
            if is_alive and (host := file.read()) != socket.gethostname():
                return host
        return None

    def _is_renewed(self) -> bool:
        """Wait to see whether the other machine's claim is a live one, or only has not lapsed."""
        with contextlib.suppress(FileNotFoundError):
            before = self._holder.stat().st_mtime
            time.sleep(_CLAIM_SECONDS / 8)
            with self._holder.open() as file:  # Only opening it gets past NFS's cache.
                return os.fstat(file.fileno()).st_mtime != before
        return False

    def _claim(self, held: contextlib.ExitStack) -> bool:
        """Keep other machines out too, as a shared file system may keep its locks to each."""
        if self.other_host():
            return False
        self._holder.unlink(missing_ok=True)
        try:
            with self._holder.open("x") as file:
                file.write(socket.gethostname())
        except OSError as error:  # A full disk must not keep readers out.
            return not isinstance(error, FileExistsError)
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_CLAIM_SECONDS / 10):
                if host := self.other_host():
                    print(f"{host} has taken {self.folder} over", file=sys.stderr, flush=True)
                    os._exit(1)  # Two machines that write to one SQLite file would destroy it.
                with contextlib.suppress(OSError):
                    os.utime(self._holder)

        threading.Thread(target=renew, daemon=True).start()
        held.callback(self._holder.unlink, missing_ok=True)
        held.callback(released.set)
        return True

    def publish(self, address: ServiceAddress) -> None:
        """Record where the service listens, for clients to find."""
        self._write(
            self._address,
            json.dumps({k: v for k, v in address._asdict().items() if v is not None}),
            replace=True,
        )

    def withdraw(self) -> None:
        """Remove the recorded address."""
        self._address.unlink(missing_ok=True)

    def address(self) -> ServiceAddress | None:
        """Return where the service listens. Raise StartupError if only another machine can call."""
        try:
            address = ServiceAddress(**json.loads(self._address.read_text()))
        except FileNotFoundError:
            return None
        host = self.other_host()
        if host and "//127.0.0.1:" in address.url:
            if not self._is_renewed():
                return None
            how = f", as with `srun --jobid={address.job} --overlap rungway ...`" * bool(
                address.job
            )
            raise StartupError(f"a service on {host} holds {self.folder}; run this there{how}")
        return address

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
        except OSError as error:
            file.close()
            fix = "put RUNGWAY_HOME on a file system that has them"
            raise StartupError(f"{self.folder} has no locks ({error.strerror}); {fix}") from None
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
