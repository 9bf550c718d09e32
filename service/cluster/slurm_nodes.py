"""Starts a Ray node on each machine of a SLURM allocation. `srun` runs this module on each."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rungway.common.http import address_towards
from rungway.common.processes import TAG_PREFIX, ProcessTree
from rungway.common.slurm import given_on_this_node

_MISSED_CALLS = 3


def start_nodes(count: int, head: str, folder: str, store_bytes: int) -> "subprocess.Popen[bytes]":
    """Start one job step that holds all of the allocation. `folder` is Ray's on every node."""
    srun = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--export=ALL"]
    srun += ["--whole", "--overlap", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"]
    node = [sys.executable, "-P", "-m", __name__, head, folder, str(store_bytes)]
    # With the head's tag, the node beside it would be killed before it could clean up.
    env = {name: value for name, value in os.environ.items() if not name.startswith(TAG_PREFIX)}
    command = [*srun, "--no-kill", "--chdir=/", *node]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env)


def _run_node(head: str, folder: str, store_bytes: str) -> None:
    """Keep a node up for as long as its head answers."""
    host, _, port = head.rpartition(":")
    cpus, gpus = given_on_this_node(os.environ)
    with contextlib.ExitStack() as cleanup:
        Path(folder).mkdir(mode=0o700, exist_ok=True)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        # Workers keep their folders, caches and locks here, apart from any other job's.
        own = tempfile.TemporaryDirectory(prefix="rungway-", ignore_cleanup_errors=True)
        env = {**os.environ, "TMPDIR": cleanup.enter_context(own)}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--address={head}"]
        start += [
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--object-store-memory={store_bytes}",
        ]
        start += [f"--node-ip-address={address_towards(host)}", "--block"]
        # Any free ports will do, and the usual ones may be another user's.
        start += [
            f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")
        ]
        cleanup.callback((node := ProcessTree(start, env)).kill)
        # In a cancelled job, SIGKILL may come before the processes have all been found.
        for made in (own.name, folder):
            cleanup.callback(shutil.rmtree, made, ignore_errors=True)
        missed = 0
        while node.root.poll() is None and missed < _MISSED_CALLS:
            time.sleep(1)
            try:
                socket.create_connection((host, int(port)), timeout=10).close()
                missed = 0
            except OSError:
                missed += 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Without `B:`, the wall-time warning goes to the steps. Trials must outlive it to save.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    _run_node(*sys.argv[1:])
