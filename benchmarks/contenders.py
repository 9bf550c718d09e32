"""Runs one search on Rungway or on Ray Tune, as a user would, and times it from outside."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rungway.client import Client
from rungway.common.processes import ProcessTree
from rungway.common.settings import read_settings
from rungway.service.cluster.cluster import driver_environment

WORKLOADS = Path(__file__).parent.absolute() / "workloads"
RUNGWAY = [sys.executable, "-m", "rungway"]


@dataclasses.dataclass(frozen=True)
class Search:
    workload: str
    trials: int
    max_steps: int
    asha: bool = True
    module: str = "on_rungway"


@dataclasses.dataclass(frozen=True)
class Timing:
    launched: float
    first_result: float
    finished: float
    ledger: list[list[str]]

    @property
    def seconds_searching(self) -> float:
        """From the start of the first trial until the tool says that the last has ended."""
        return self.finished - min(float(entry[2]) for entry in self.ledger)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as folder:
        yield Path(folder)


def environment(folder: Path) -> dict[str, str]:
    own = {k: v for k, v in os.environ.items() if not k.startswith(("RUNGWAY_", "RAY_"))}
    return own | {"RUNGWAY_HOME": str(folder / "home")}


def on_rungway(search: Search, folder: Path) -> Timing:
    project = folder / "project"
    project.mkdir(exist_ok=True)
    for name in ("work.py", "on_rungway.py", "with_torch.py"):
        (project / name).write_bytes((WORKLOADS / name).read_bytes())
    spec = {
        "metric": "loss",
        "max_steps": search.max_steps,
        "space": {"x": {"type": "float", "low": 0, "high": 1}, "workload": search.workload},
        "trial": {"function": f"{search.module}:main"},
        "limits": {"trials": search.trials},
        "scheduler": {"name": "asha" if search.asha else "full"},
        "sampler": {"name": "random"},
        "env": {"LEDGER": str(folder / "ledger")},
    }
    (project / "spec.yaml").write_text(json.dumps(spec))
    return _time([*RUNGWAY, "run", str(project / "spec.yaml")], environment(folder), folder)


def on_tune(search: Search, folder: Path, tuned: bool = True) -> Timing:
    own = environment(folder)
    # Tune's Ray gets the same fences as the embedded one: loopback only, and no calls out.
    env = driver_environment(read_settings(own), own) | {"LEDGER": str(folder / "ledger")}
    job = json.dumps(dataclasses.asdict(search))
    command = [sys.executable, str(WORKLOADS / "on_tune.py"), job, str(folder)]
    return _time([*command, "tuned" if tuned else "default"], env, folder)


def _time(command: list[str], env: dict[str, str], folder: Path) -> Timing:
    (folder / "ledger").unlink(missing_ok=True)
    os.sync()
    launched = time.time()
    tree = ProcessTree(command, env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        assert tree.root.stderr
        lines = [(time.time(), line) for line in tree.root.stderr]
        if tree.root.wait():
            raise RuntimeError("".join(line for _, line in lines))
    finally:
        tree.kill()
    finished = next(at for at, line in lines if line.startswith("Finished"))
    first_result = next((at for at, line in lines if "best" in line.split()), finished)
    ledger = [line.split() for line in (folder / "ledger").read_text().splitlines()]
    return Timing(launched, first_result, finished, ledger)


@contextlib.contextmanager
def service(folder: Path, **variables: str) -> Iterator[tuple[str, int]]:
    """A running `rungway serve`: its URL and its process id."""
    command = [*RUNGWAY, "serve", "--port", "0"]
    tree = ProcessTree(command, environment(folder) | variables, stdout=subprocess.PIPE, text=True)
    try:
        assert tree.root.stdout
        yield tree.root.stdout.readline().split()[-1], tree.root.pid
    finally:
        tree.kill(grace=20)


@contextlib.contextmanager
def served(folder: Path, **variables: str) -> Iterator[tuple[Client, int]]:
    """As `service`, with a client."""
    with service(folder, **variables) as (url, pid):
        yield Client(url, (folder / "home/token").read_text()), pid


def run_on_tune(script: str, job: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
    """Give a job to one of the workloads, under embedded Ray's fences, and return its figures."""
    with scratch() as folder:
        (folder / "job.json").write_text(json.dumps(job))
        own = environment(folder)
        command = [sys.executable, str(WORKLOADS / script), str(folder)]
        env = driver_environment(read_settings(own), own)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WORKLOADS), env.get("PYTHONPATH")]))
        with open(folder / "log", "w") as log:
            tree = ProcessTree(command, env, stdout=log, stderr=subprocess.STDOUT)
        figures, deadline = folder / "figures.json", time.time() + (timeout or math.inf)
        try:
            while tree.root.poll() is None and not figures.exists() and time.time() < deadline:
                time.sleep(0.1)
        finally:
            tree.kill()
        if not figures.exists():
            log_end = (folder / "log").read_text()[-4000:]
            raise RuntimeError(f"Ray Tune failed, or ran out of time:\n{log_end}")
        return json.loads(figures.read_text())
