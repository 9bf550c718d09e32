"""The service's handle on Ray, which is driven from a child process.

Ray aborts its driver when it loses its head node, and needs its own HOME from before it is
imported. In a child, neither touches the service, and Ray starts while the service still does.
"""

import contextlib
import hashlib
import json
import os
import queue
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from rungway.common.processes import ProcessTree, new_tag, sweep
from rungway.common.ray_setup import ON_LOOPBACK, RAY_VARIABLES, folder_for_sockets, ray_home
from rungway.common.settings import Settings
from rungway.common.storage import OWN_BUCKET
from rungway.service.cluster.messages import Command, Down, Notice


def driver_environment(settings: Settings, own: Mapping[str, str]) -> dict[str, str]:
    """Build the driver's environment.

    This also writes the file that keeps embedded Ray from calling cloud metadata addresses.
    """
    env = {name: value for name, value in own.items() if not name.startswith("RUNGWAY_")}
    env |= {OWN_BUCKET: own[OWN_BUCKET]} if OWN_BUCKET in own else {}
    env |= RAY_VARIABLES
    if settings.ray_address:
        return env | {"RAY_ADDRESS": settings.ray_address}
    env.pop("RAY_ADDRESS", None)
    user_home = own.get("HOME") or str(Path.home())
    if settings.slurm and settings.slurm.needs_srun:
        env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    else:
        env |= ON_LOOPBACK
        env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return env | {
        "HOME": ray_home(settings.home / "ray"),
        "RUNGWAY_USER_HOME": user_home,
        "PYTHONUSERBASE": site.getuserbase(),  # Packages of `pip install --user` stay in reach.
        "RAY_AUTH_MODE": "token",
        # Low enough that the service answers first, without yielding to all else on the machine.
        "RAY_worker_niceness": own.get("RAY_worker_niceness", "5"),
    }


class RayCluster:
    def __init__(self, settings: Settings) -> None:
        self.notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
        self.on_notice: Callable[[], None] = lambda: None
        self.scratch = None if settings.ray_address or settings.slurm else settings.home / "scratch"
        self.log = settings.home / "ray.log"
        self._settings = settings
        self._record = settings.home / "ray.tag"
        self._driver: ProcessTree | None = None
        self._cleanup = contextlib.ExitStack()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()

    def start(self) -> None:
        self._clear_leftovers()
        tag = self._tag_prefix() + new_tag()[:6]
        self._record.write_text(tag)
        _temporary_folder(tag).mkdir(mode=0o700)
        if self.scratch:
            self.scratch.mkdir()
        env = driver_environment(self._settings, os.environ)
        if (slurm := self._settings.slurm) and not slurm.needs_srun:
            # The home may be on a shared file system, and other jobs may be on this node.
            own = self._cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="rungway-", ignore_cleanup_errors=True)
            )
            env["TMPDIR"] = own
        with self.log.open("wb") as log:
            self._driver = ProcessTree(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "rungway.service.cluster.driver",
                    str(_temporary_folder(tag)),
                    *["--join"] * self._settings.joins_ray,
                    *["--slurm"] * bool(slurm),
                ],
                env,
                tag,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=_temporary_folder(tag),  # Ray puts the driver's folder on its actors' path.
            )
        self._commands = queue.SimpleQueue()
        threading.Thread(target=self._read_notices, args=[self._driver.root], daemon=True).start()
        threading.Thread(
            target=_write_commands, args=[self._driver.root, self._commands], daemon=True
        ).start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        """Stop the driver. Ray keeps nothing that needs saving, so embedded Ray is killed."""
        if self._driver:
            self._commands.put(None)
            if self._settings.ray_address:  # Leaving in good order frees its idle actors at once.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._driver.root.wait(10)
            self._driver.kill()
            self._driver = None
        self._clear_leftovers()

    def _tag_prefix(self) -> str:
        """Return what marks this very folder's tags. A copy of a live home has the original's."""
        status = self._settings.home.stat()
        return hashlib.sha256(f"{status.st_dev}/{status.st_ino}".encode()).hexdigest()[:8]

    def _clear_leftovers(self) -> None:
        self._cleanup.close()
        if self._record.exists():
            if (tag := self._record.read_text()).startswith(self._tag_prefix()):
                sweep(tag)
                shutil.rmtree(_temporary_folder(tag), ignore_errors=True)
            self._record.unlink()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _read_notices(self, driver: "subprocess.Popen[bytes]") -> None:
        assert driver.stdout
        last = Down(kind="down", cause="its driver died")
        with driver.stdout as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                notice = json.loads(line)
                if notice["kind"] == "down":
                    last = notice
                    break
                self.notices.put(notice)
                self.on_notice()
        self.notices.put(last)
        self.on_notice()


class NoCluster(RayCluster):
    """A cluster without nodes, for a service that only answers external trials."""

    def start(self) -> None:
        self.notices.put({"kind": "adopted", "workers": []})

    def send(self, command: Command) -> None:
        """Drop the command: no worker is ever planned, so only notices of demand arrive."""


def _write_commands(
    driver: "subprocess.Popen[bytes]", commands: queue.SimpleQueue[Command | None]
) -> None:
    assert driver.stdin
    with contextlib.suppress(BrokenPipeError), driver.stdin as pipe:
        while command := commands.get():
            pipe.write(json.dumps(command).encode() + b"\n")
            pipe.flush()


def _temporary_folder(tag: str) -> Path:
    return Path(folder_for_sockets(), f"rungway-{tag}")
