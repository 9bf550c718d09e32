"""Starting the embedded service when a run needs workers and no service is running."""

import subprocess
import sys
import time

from rungway.client import Client
from rungway.client.discovery import poll_home
from rungway.common.errors import StartupError
from rungway.common.home import Home, ServiceAddress
from rungway.common.settings import read_settings
from rungway.common.slurm import is_running


class ServiceLauncher:
    """Provides a service with workers. It starts an embedded one if needed, and restarts it."""

    def __init__(self) -> None:
        self.settings = read_settings()
        self._home = None if self.settings.url else Home(self.settings.home)
        self._registration = self._home.register_run() if self._home else None
        self._daemon: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_remote(self) -> bool:
        return self._home is None

    @property
    def will_start_workers(self) -> bool:
        """Whether this process will start the service, so that workers inherit its environment."""
        return bool(self._home and not self.settings.ray_address and not self._home.address())

    @property
    def is_embedded(self) -> bool:
        address = self._home and self._home.address()
        return bool(address and address.embedded)

    def connect(self) -> Client:
        """Return a client of the service, after starting the embedded one if none is running."""
        settings, home = self.settings, self._home
        if home is None:
            return Client(patience=0)
        for _ in poll_home(home):
            self._check_daemon(home)
            if self._daemon is None and (lock := home.hold()):
                lock.close()
                self._start_daemon(home)
            elif (address := home.address()) and self._may_use(address):
                return Client(address.url, settings.token or home.token(), patience=0)
        raise AssertionError("unreachable")

    def _may_use(self, address: ServiceAddress) -> bool:
        """Whether a service is to be used. In a SLURM job, one of an earlier job is waited out."""
        slurm = self.settings.slurm
        if not (slurm and address.job):
            return True
        if address.job != slurm.job and is_running(address.job):
            fix = "give each job a RUNGWAY_HOME of its own"
            raise StartupError(f"SLURM job {address.job} is using {self.settings.home}; {fix}")
        time.sleep(0 if address.job == slurm.job else 1)
        return address.job == slurm.job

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
        """Forget a service process that has exited, and raise its error if it reported one."""
        if self._daemon and (code := self._daemon.poll()) is not None:
            self._daemon = None
            if code == 1:
                with home.log.open("rb") as log:
                    log.seek(self._log_start)
                    cause = log.read()[-2000:].decode(errors="replace").strip()
                cause = cause or f"it could not log why; is the disk of {home.folder} full?"
                raise StartupError(f"the embedded service stopped: {cause}")

    def close(self) -> None:
        """Release the embedded service. The last run waits until it and its workers are gone."""
        home = self._home
        if home is None or self._registration is None:
            return
        self._registration.close()
        busy_polls = 0
        for _ in poll_home(home):
            # The service's own check holds the lock for an instant, so one poll proves nothing.
            busy_polls = busy_polls + 1 if home.has_runs() else 0
            address = home.address()
            if busy_polls >= 3 or (address and not address.embedded):
                return
            is_own_alive = self._daemon is not None and self._daemon.poll() is None
            if not is_own_alive and (lock := home.hold()):
                lock.close()
                return
