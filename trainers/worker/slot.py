"""The Ray actor: a share of one node, on which worker processes run one after another.

The user's code runs in a child process, not in the actor. So its environment is set before its
interpreter starts, a crash is seen with its signal and last words, its whole tree can be killed,
and the next experiment gets a clean process without waiting for Ray to start one.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from rungway import caps
from rungway.connection import Connection, Refused, Unreachable
from rungway.kinds import kind_of
from rungway.processes import ProcessTree, describe_exit
from rungway.protocol import Launch
from rungway.trainers.data.shelf import Shelf, node_folder
from rungway.trainers.worker.cores import CAN_PIN, Cores, NoSuchCores, pool_for
from rungway.trainers.worker.environment import Redactor, trial_environment
from rungway.trainers.worker.patience import Patience
from rungway.trainers.worker.scratch import scratch_folder

_LAST_WORDS_BYTES = 4 * caps.KIB


class _Process:
    """A worker process. It imports what it is told to, then waits for its launch."""

    def __init__(self, env: dict[str, str], preloads: list[str]) -> None:
        self.started_with = (env, preloads)
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        fcntl.fcntl(self.output, fcntl.F_SETFL, os.O_APPEND)
        self.tree = ProcessTree(
            [sys.executable, "-P", "-u", "-m", "rungway.trainers.worker.main", *preloads],
            env,
            stdin=subprocess.PIPE,
            stdout=self.output,
            stderr=self.output,
            cwd="/",
        )

    def launch(self, launch: Launch) -> None:
        # The launch holds a credential, so it goes by a pipe rather than by an argument.
        assert self.tree.root.stdin
        with contextlib.suppress(BrokenPipeError), self.tree.root.stdin as pipe:
            pipe.write(json.dumps(launch).encode() + b"\n")

    def close(self) -> str:
        """Kill its whole tree, and return the end of its output."""
        self.tree.kill()
        with self.output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
            return output.read().decode(errors="replace")


def _preloads(spec: dict[str, Any]) -> list[str]:
    """Only what is imported before the user's code in any case, so that it changes nothing."""
    match kind_of(spec["trial"]):
        case "supervised":
            is_digits = spec["trial"]["recipe"]["data"] == "digits"
            return ["rungway.trainers.packs.packer"] + ["sklearn.datasets"] * is_digits
        case "impala":
            return ["rungway.trainers.rl.impala"]
    return []


class Slot:
    """`stop` is called from a second thread while `run` blocks."""

    def __init__(self) -> None:
        self._running: tuple[str, ProcessTree] | None = None
        self._stopped: str | None = None
        self._spare: _Process | None = None

    def run(self, launch: Launch) -> str:
        """Run a worker to its end. Returns what completes the sentence "The worker ..."."""
        spec = launch["spec"]
        env = trial_environment(spec, os.environ, launch["storage_url"])
        if "place" in launch and spec["resources"]["gpus"]:
            env["CUDA_VISIBLE_DEVICES"] = launch["place"]["devices"]
        exclusive = int(spec["resources"]["cpus"]) if spec["resources"].get("exclusive") else 0
        mates = launch["place"]["local_size"] if "place" in launch else 1
        try:
            pool = pool_for(spec["resources"].get("affinity", "any"), exclusive * mates or 1)
        except NoSuchCores as error:
            return f"cannot have its cores: {error}"
        Patience(launch).wait_for_room(unless=lambda: self._stopped == launch["worker"])
        process = self._take_spare(env, _preloads(spec))
        with scratch_folder(launch["scratch"]) as scratch:
            Shelf(node_folder(Path(scratch))).sweep()
            self._running = (launch["worker"], process.tree)
            try:
                cores = Cores(Path(scratch).parent, process.tree.root.pid, pool, exclusive)
                with self._seated(cores, launch):
                    if self._stopped != launch["worker"]:
                        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
                        process.launch(launch | {"scratch": scratch, "devices": devices})
                        _supervise(process.tree.root, launch)
            finally:
                self._running = None
                last_words = Redactor(spec["secrets"], env)(process.close())
        # The next worker is most likely like this one, so its imports can start now.
        if not (exclusive or "apply" in spec):  # They would disturb a timing, or be in vain.
            self._spare = _Process(*process.started_with)
        return f"{describe_exit(process.tree.root.returncode)}\n{last_words}".strip()

    @contextlib.contextmanager
    def _seated(self, cores: Cores, launch: Launch) -> Iterator[None]:
        def is_settled() -> bool:
            return not CAN_PIN or self._stopped == launch["worker"] or cores.take()

        Patience(launch).wait_for(is_settled, "other trials have its cores to themselves")
        try:
            yield
        finally:
            cores.leave()

    def _take_spare(self, env: dict[str, str], preloads: list[str]) -> _Process:
        spare, self._spare = self._spare, None
        if spare and spare.started_with == (env, preloads) and spare.tree.root.poll() is None:
            return spare
        if spare:
            spare.close()
        return _Process(env, preloads)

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
    used, rank = 0.0, launch["place"]["rank"] if "place" in launch else 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(launch["lease_seconds"] / 4)
            connection.close()
            return
        with contextlib.suppress(psutil.Error, Refused, Unreachable):
            before, used = used, sum(watched.cpu_times()[:2])
            if used > before and watched.status() != psutil.STATUS_STOPPED:
                connection.close()  # Calls are so rare that the service may have hung up.
                connection.call("POST", f"/workers/{launch['worker']}/heartbeat?rank={rank}")
