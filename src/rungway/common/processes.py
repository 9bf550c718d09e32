"""Process trees that never outlive the process that started them, even after `kill -9`.

A tree is a process group plus a tag in the environment, which also finds processes that left the
group. A small shell, the guard, waits on a pipe from the owner. If the pipe closes with no
goodbye, the owner is dead, and the guard kills the tree.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

OWN_THREAD = "rungway-"  # It starts the name of a worker's thread that outlasts a job on purpose.
TAG_PREFIX = "RUNGWAY_TREE_"

# The guard is orphaned at once, because Ray kills a dying actor's direct children.
_GUARD = """
exec 3<&0
(read -r group <&3; read -r goodbye <&3 && exit
 kill -s KILL -- "-$group"; exec "$1" -P -m rungway.common.processes "$2") &
"""


def new_tag() -> str:
    return secrets.token_hex(6)


class ProcessTree:
    """A command and all the processes that it starts."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], tag: str | None = None, **options: Any
    ) -> None:
        """Start `command` in a session of its own; `options` go to `subprocess.Popen`."""
        self._tag = tag or new_tag()
        self._killed = False
        watched, self._lifeline = os.pipe()
        subprocess.run(
            ["/bin/sh", "-c", _GUARD, "rungway-guard", sys.executable, self._tag],
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={k: v for k, v in os.environ.items() if not k.startswith(TAG_PREFIX)},
            cwd="/",
            start_new_session=True,
            check=True,
        )
        os.close(watched)
        inherited = {k: v for k, v in os.environ.items() if k.startswith(TAG_PREFIX)}
        tagged = {**env, **inherited, TAG_PREFIX + self._tag: "1"}
        try:
            self.root = subprocess.Popen(command, env=tagged, start_new_session=True, **options)
        except OSError:
            self._dismiss_guard(b"\n\n")
            raise
        os.write(self._lifeline, b"%d\n" % self.root.pid)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.root.pid, number)

    def kill(self, grace: float = 0) -> None:
        """Kill every process and wait for it. With `grace`, send SIGTERM that long before."""
        if self._killed:
            return
        if grace:
            self.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.root.wait(grace)
        self.signal(signal.SIGKILL)
        self.root.wait()
        sweep(self._tag, group=self.root.pid)
        self._killed = True
        self._dismiss_guard(b"\n")

    def _dismiss_guard(self, goodbye: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, goodbye)
        os.close(self._lifeline)


def sweep(tag: str, group: int | None = None) -> None:
    """Kill every process that carries `tag` or is in `group`, and wait until they are gone."""
    import psutil  # Workers that start no process never pay for this import.

    deadline = time.monotonic() + 10  # A process stuck in a device driver may never die.
    dying: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if pid != os.getpid() and (
                    os.getpgid(pid) == group or TAG_PREFIX + tag in process.environ()
                ):
                    process.kill()
                    dying.add(process)
        for process in list(dying):
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            dying.remove(process)
        if not dying:
            return
        time.sleep(0.005)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


if __name__ == "__main__":
    sweep(sys.argv[1])
