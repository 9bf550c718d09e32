"""The Ray actor: a share of one node, on which worker processes run one after another.

The user's code runs in a child process, not in the actor. So its environment is set before its
interpreter starts, a crash is seen with its signal and last words, its whole tree can be killed,
and the next experiment gets a clean process without waiting for Ray to start one.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

import psutil

from rungway import caps
from rungway.connection import Connection, Refused, Unreachable
from rungway.processes import ProcessTree, describe_exit
from rungway.protocol import Launch
from rungway.trainers.worker.environment import Redactor, trial_environment

_LAST_WORDS_BYTES = 4 * caps.KIB


class Slot:
    """`stop` is called from a second thread while `run` blocks."""

    def __init__(self) -> None:
        self._running: tuple[str, ProcessTree] | None = None
        self._stopped: str | None = None

    def ready(self) -> None:
        """Returns once Ray has placed the actor."""

    def run(self, launch: Launch) -> str:
        """Run a worker to its end. Returns what completes the sentence "The worker ..."."""
        env = trial_environment(launch["spec"], os.environ, launch["storage_url"])
        with (
            tempfile.TemporaryDirectory(
                prefix="rungway-", dir=launch["scratch"], ignore_cleanup_errors=True
            ) as scratch,
            Path(scratch, "output").open("a+b") as output,
        ):
            tree = ProcessTree(
                [sys.executable, "-P", "-u", "-m", "rungway.trainers.worker.main", scratch],
                env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=scratch,
            )
            self._running = (launch["worker"], tree)
            try:
                assert tree.root.stdin
                with contextlib.suppress(BrokenPipeError), tree.root.stdin as pipe:
                    pipe.write(json.dumps(launch).encode() + b"\n")
                if self._stopped != launch["worker"]:
                    _supervise(tree.root, launch)
            finally:
                self._running = None
                tree.kill()
            last_words = Redactor(launch["spec"]["secrets"], env)(_tail(output))
            return f"{describe_exit(tree.root.returncode)}\n{last_words}".strip()

    def stop(self, worker: str) -> None:
        self._stopped = worker
        if (running := self._running) and running[0] == worker:
            running[1].signal(signal.SIGKILL)


def _supervise(process: "subprocess.Popen[bytes]", launch: Launch) -> None:
    """Wait for the worker's exit, renewing its lease for as long as it computes.

    The worker renews its own lease, but not while a long native call holds Python's lock.
    """
    connection = Connection(launch["url"], launch["token"], timeout=launch["lease_seconds"] / 4)
    watched = psutil.Process(process.pid)
    used = 0.0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(launch["lease_seconds"] / 4)
            connection.close()
            return
        with contextlib.suppress(psutil.Error, Refused, Unreachable):
            before, used = used, sum(watched.cpu_times()[:2])
            if used > before and watched.status() != psutil.STATUS_STOPPED:
                connection.close()  # Calls are so rare that the service may have hung up.
                connection.call("POST", f"/workers/{launch['worker']}/heartbeat")


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
    return output.read().decode(errors="replace")
