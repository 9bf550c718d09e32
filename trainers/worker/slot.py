"""The slot: a Ray actor that holds a share of one node and runs workers one after another.

The user's code runs in a child process, not in the actor. So its environment is set before its
interpreter starts, a crash is seen with its signal and last output, its whole tree can be killed,
and the next experiment gets a clean process without waiting for Ray to start one.
"""

import contextlib
import fcntl
import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from rungway.common import size_limits
from rungway.common.http import HttpConnection, Refused, Unreachable
from rungway.common.processes import ProcessTree, describe_exit
from rungway.common.protocol import Launch
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.common.spec import ResourcesView, WorkerSpec
from rungway.trainers.data.cache_folder import CacheFolder, node_folder
from rungway.trainers.process.environment import Redactor, base_environment, trial_environment
from rungway.trainers.worker.cores import CAN_PIN, Cores, NoSuchCores, pool_for
from rungway.trainers.worker.preloading import TORCH, is_read_at_start, preloads_for
from rungway.trainers.worker.progress import CODE_FILE, StepFile
from rungway.trainers.worker.scratch import scratch_folder, shared_folder

_OUTPUT_TAIL_BYTES = 12 * size_limits.KIB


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
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            return output.read().decode(errors="replace")


class Slot:
    """Runs one worker at a time. Other threads may call `stop` and `warm_up` while `run` blocks."""

    def __init__(self) -> None:
        self._running: tuple[str, ProcessTree] | None = None
        self._stopped: str | None = None
        self._choosing = threading.RLock()
        self._spares: dict[bool, _Process] = {}  # keyed by whether they have preloads
        self._preloads: dict[str, list[str]] = {}  # of the last experiment

    def warm_up(self, storage_url: str) -> None:
        """Start a spare process that imports torch, before the first experiment is submitted."""
        if importlib.util.find_spec("torch") and not self._running:
            self._prepare(base_environment(ResourcesView(), os.environ, storage_url), TORCH)

    def run(self, launch: Launch) -> str:
        """Run a worker until it exits. The result completes the sentence "The worker ..."."""
        spec = WorkerSpec.of(launch["spec"])
        env = trial_environment(spec, os.environ, launch["storage_url"])
        if "place" in launch and spec.resources.gpus:
            env["CUDA_VISIBLE_DEVICES"] = launch["place"]["devices"]
        exclusive = int(spec.resources.cpus) if spec.resources.exclusive else 0
        local_ranks = launch["place"]["local_size"] if "place" in launch else 1
        try:
            pool = pool_for(spec.resources.affinity, exclusive * local_ranks or 1)
        except NoSuchCores as error:
            return f"cannot have its cores: {error}"
        OutageRetry(launch).wait_for_room(unless=lambda: self._stopped == launch["worker"])
        with contextlib.ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(scratch_folder(launch["scratch"])))
            scope = spec.scope(launch["experiment"])
            shared = cleanup.enter_context(shared_folder(launch["scratch"], scope))
            # Variables that are not read at start-up are set late, so that a spare can serve.
            own = {name: env[name] for name in (*spec.env, *spec.secrets) if name in env}
            late = {name: value for name, value in own.items() if not is_read_at_start(name)}
            early = {name: value for name, value in env.items() if name not in late}
            process = self._take_spare(early, self._preloads_for(launch, spec, scratch))
            self._running = (launch["worker"], process.tree)
            try:
                CacheFolder(node_folder(scratch)).sweep()
                cores = Cores(scratch.parent, process.tree.root.pid, pool, exclusive)
                with self._holding_cores(cores, launch):
                    if self._stopped != launch["worker"]:
                        launch = launch | {"scratch": str(scratch), "shared": str(shared)}
                        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
                        process.launch(launch | {"devices": devices, "variables": late})
                        _supervise(process.tree.root, launch)
            finally:
                self._running = None
                output_tail = Redactor(spec.secrets, env)(process.close())
            where = f" in step {step}" if (step := StepFile.read(scratch)) else ""
        # The next worker is most likely like this one, so its imports can start now.
        if not (exclusive or spec.apply):  # They would disturb a timing, or go unused.
            self._prepare(*process.started_with)
        return f"{describe_exit(process.tree.root.returncode)}{where}\n{output_tail}".strip()

    def _preloads_for(self, launch: Launch, spec: WorkerSpec, scratch: Path) -> list[str]:
        """Return the modules to preload, which for a function depend on its code.

        The code is left in the worker's folder, so that it is fetched only once.
        """
        id = spec.scope(launch["experiment"])
        if id not in self._preloads:
            code = _fetch_code(launch) if spec.code and spec.trial.function else None
            if code:
                with contextlib.suppress(OSError):
                    (draft := scratch / "draft").write_bytes(code)
                    draft.rename(scratch / CODE_FILE)
            self._preloads = {id: preloads_for(spec, code)}
        return self._preloads[id]

    @contextlib.contextmanager
    def _holding_cores(self, cores: Cores, launch: Launch) -> Iterator[None]:
        def is_settled() -> bool:
            return not CAN_PIN or self._stopped == launch["worker"] or cores.take()

        OutageRetry(launch).wait_for(is_settled, "other trials have its cores to themselves")
        try:
            yield
        finally:
            cores.leave()

    def _prepare(self, env: dict[str, str], preloads: list[str]) -> None:
        with self._choosing:
            self._spares[bool(preloads)] = self._take_spare(env, preloads)

    def _take_spare(self, env: dict[str, str], preloads: list[str]) -> _Process:
        with self._choosing:
            spare = self._spares.pop(bool(preloads), None)
        if spare and spare.started_with == (env, preloads) and spare.tree.root.poll() is None:
            return spare
        if spare:
            spare.close()
        return _Process(env, preloads)

    def stop(self, worker: str) -> None:
        self._stopped = worker
        if (running := self._running) and running[0] == worker:
            running[1].signal(signal.SIGKILL)


def _fetch_code(launch: Launch) -> bytes | None:
    """Try once to download the code. If that fails, the worker fetches it itself, with retries."""
    connection = HttpConnection(launch["url"], launch["token"], timeout=launch["lease_seconds"] / 4)
    with contextlib.suppress(Refused, Unreachable), contextlib.closing(connection):
        connection.download(f"/workers/{launch['worker']}/code", buffer := io.BytesIO())
        return buffer.getvalue()
    return None


def _supervise(process: "subprocess.Popen[bytes]", launch: Launch) -> None:
    """Wait for the worker's exit, renewing its lease for as long as it computes.

    The worker renews its own lease, but not while a long native call holds Python's lock.
    """
    connection = HttpConnection(launch["url"], launch["token"], timeout=launch["lease_seconds"] / 4)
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
