"""What large experiments cost the service and the other searches. Workers are as in load.py.

Usage: python benchmarks/scale.py [tenth] [neighbours] [league] [objectives] [history] [waiting]
`tenth` runs the other parts at a tenth of their sizes.
"""

import contextlib
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil
from contenders import scratch
from figures import print_table
from load import SPEC, deployment

from rungway.common.http import HttpConnection
from rungway.spec.experiment import parse_spec

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from harness import Harness

RUNS, LEAST_SECONDS, STEP_SECONDS = 3, 3, 0.02
SMALL = SPEC | {"limits": {"time": "24h", "concurrent": 2}}
Metrics = Callable[[dict[str, Any], int], dict[str, float]]
# It has a process of its own, or it would also time this one's parsing of large answers.
_HEALTH_CHECKER = """
import http.client, select, sys, time
connection, slowest = http.client.HTTPConnection(sys.argv[1]), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.05)[0]:
    began = time.perf_counter()
    connection.request("GET", "/healthz")
    connection.getresponse().read()
    slowest = max(slowest, 1000 * (time.perf_counter() - began))
print(slowest)
"""


@contextlib.contextmanager
def engine_in(home: Path) -> Iterator[Harness]:
    home.mkdir(exist_ok=True)
    with contextlib.closing(Harness(f"sqlite:///{home}/rungway.db", home / "files")) as harness:
        yield harness


def loss(job: dict[str, Any], step: int) -> dict[str, float]:
    return {"loss": job["params"]["x"] + 1 / step}


def ended(job: dict[str, Any], max_steps: int, metrics: Metrics) -> dict[str, Any]:
    """Return the update with which a worker would end a job."""
    steps = range(job["start_step"] + 1, job["stop_step"] + 1)
    reports = [{"step": step, "metrics": metrics(job, step)} for step in steps]
    name = f"trial{job['trial']}-attempt{job['attempt']}-step{steps[-1]}"
    reports[-1]["checkpoint"] = {"name": name, "size": 1}
    reports[-1]["matches"] = [
        {"opponent": each["trial"], "opponent_step": each["step"], "draws": 0}
        | {"wins": random.randint(2, 8), "losses": random.randint(1, 7)}
        for each in job.get("opponents", ())
    ]
    ending = {"outcome": "completed" if steps[-1] == max_steps else "reached"}
    owner = {"trial": job["trial"], "attempt": job["attempt"]}
    return owner | {"reports": reports, "output": "", "ending": ending}


def answers(sync: Callable[[Any], Any], max_steps: int, metrics: Metrics, wanted: int) -> Iterator:
    """Train jobs at no cost, and yield the list of each call's new jobs."""
    jobs, sequence, is_over = [], 0, False
    while not is_over:
        updates, sequence = [ended(job, max_steps, metrics) for job in jobs], sequence + 1
        answer = sync({"sequence": sequence, "updates": updates, "wanted": wanted})
        jobs, is_over = answer["jobs"], answer["retire"]
        time.sleep(0 if jobs else 0.001)
        yield jobs


def training(harness: Harness, id: str, metrics: Metrics = loss, wanted: int = 1) -> Iterator:
    harness.engine.register_worker(id)  # One worker alone would get no batches.
    worker, _, spec = harness.engine.register_worker(id)
    return answers(
        lambda call: harness.engine.sync(worker, call), spec["max_steps"], metrics, wanted
    )


def finished(home: Path, spec: dict[str, Any], metrics: Metrics = loss) -> str:
    with engine_in(home) as harness:
        id = harness.engine.create(parse_spec(spec))
        for _ in training(harness, id, metrics, wanted=64):
            pass
        harness.engine.release_attached_workers()
    return id


class Probe:
    """Measures a small search's rate and `/healthz` while something else goes on."""

    def __init__(self, url: str, small: str | None = None) -> None:
        self.api, self._url = HttpConnection(url, "token", 900), url
        self.small = small or self.api.call("POST", "/experiments", SMALL)["id"]
        before = self._steps()
        while self._steps() < before + 20:
            time.sleep(0.05)

    def _steps(self) -> int:
        self.api.close()  # The service hangs up on a connection that a long action has left idle.
        return self.api.call("GET", f"/experiments/{self.small}")["steps"]

    def during(self, action: Callable[[], object]) -> tuple[float, float, float]:
        """Return steps a second, the slowest `/healthz` in ms, and the action's seconds."""
        command = [sys.executable, "-S", "-c", _HEALTH_CHECKER, self._url.removeprefix("http://")]
        checker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        checker.stdout.readline()
        steps, began, count = self._steps(), time.monotonic(), 0
        while time.monotonic() - began < LEAST_SECONDS:
            count += 1
            if action() == "once":
                break
        seconds = time.monotonic() - began
        rate = (self._steps() - steps) / seconds
        return rate, float(checker.communicate()[0]), seconds / count

    def paired(self, action: Callable[[], object]) -> tuple[float, float, float]:
        """As `during`, with the rate as a share of that in the seconds just after."""
        rate, slowest, seconds = self.during(action)
        return rate / self.during(lambda: time.sleep(LEAST_SECONDS))[0], slowest, seconds


def print_runs(title: str, runs: dict[str, list[tuple[float, float, float]]]) -> None:
    rows = []
    for name, found in runs.items():
        shares, slowest, seconds = zip(*found, strict=True)
        share, took = statistics.median(shares), statistics.median(seconds)
        rows.append([name, f"{share:.0%}", f"{max(slowest):.0f}", f"{took:.2f}"])
    header = ["Meanwhile", "Its rate (median)", "Slowest /healthz, ms", "Seconds (median)"]
    print_table(title, header, rows)


def actions_on(id: str, trials: int, url: str, home: Path) -> dict[str, Callable[[], object]]:
    api, path = HttpConnection(url, "token", 900), f"/experiments/{id}"
    env = os.environ | {"RUNGWAY_URL": url, "RUNGWAY_TOKEN": "token", "RUNGWAY_HOME": str(home)}
    export = [sys.executable, "-m", "rungway", "export", id, "--format", "json"]

    def once(*call: Any) -> Callable[[], str]:
        return lambda: [api.call(*call), "once"][1]

    return {
        "extended": once("PATCH", path, {"limits": {"trials": 2 * trials, "concurrent": 1}}),
        "paused and resumed": lambda: [
            api.call("POST", f"{path}/pause"),
            time.sleep(1),
            api.call("POST", f"{path}/resume"),
        ],
        "queried with within=1%": lambda: api.call("GET", f"{path}/leaderboard?within=1%25"),
        "asked for its cuts": lambda: api.call("GET", f"/dashboard{path}/cuts"),
        "exported": lambda: subprocess.run(export, env=env, stdout=subprocess.DEVNULL, check=True),
    }


def neighbours(scale: float) -> None:
    trials, runs = round(100_000 * scale), defaultdict(list)
    with scratch() as folder:
        id = finished(folder / "built", SPEC | {"max_steps": 9, "limits": {"trials": trials}})
        path = f"/experiments/{id}"
        for run in range(RUNS):
            home = shutil.copytree(folder / "built", folder / str(run))
            with deployment(4, STEP_SECONDS, home=home) as (url, _, _):
                probe = Probe(url)
                for name, action in actions_on(id, trials, url, folder / "user").items():
                    runs[name].append(probe.paired(action))
            with deployment(4, STEP_SECONDS, home=home) as (url, _, _):
                probe, api = Probe(url, probe.small), HttpConnection(url, "token", 900)

                def wait_for_load(api: HttpConnection = api) -> str:
                    api.call("POST", f"{path}/resume")
                    return "once"

                def delete(api: HttpConnection = api) -> str:
                    api.call("POST", f"{path}/pause")
                    time.sleep(2)  # A worker that is dismissed would end all the others' process.
                    api.call("POST", f"{path}/cancel")
                    api.call("DELETE", path)
                    return "once"

                runs["loaded after a restart"].append(probe.paired(wait_for_load))
                runs["cancelled and deleted"].append(probe.paired(delete))
            shutil.rmtree(home)
    print_runs(f"A small search beside an experiment of {trials:,} trials that is", runs)


def league(scale: float) -> None:
    snapshots, members = round(1000 * scale), 4
    spec = SPEC | {"metric": "rating", "mode": "max", "max_steps": snapshots // members}
    spec["scheduler"] = {"name": "league", "population": members, "exploiters": 0}
    spec["scheduler"] |= {"mutate": ["x"], "interval": 1}
    with scratch() as folder:
        with engine_in(folder) as harness:
            id = harness.engine.create(parse_spec(spec))
            calls = training(harness, id, lambda job, step: {"games": 1})
            for _ in range(round(0.8 * snapshots)):
                next(calls)
            harness.engine.release_attached_workers()
            harness.engine.command(id, "pause")
        with deployment(4, STEP_SECONDS, home=folder) as (url, _, _):
            probe, api, found = Probe(url), HttpConnection(url, "token"), []

            def play() -> str:
                wanted = api.call("POST", f"/experiments/{id}/resume")["steps"] + snapshots // 25
                while api.call("GET", f"/experiments/{id}")["steps"] < wanted:
                    time.sleep(0.1)
                api.call("POST", f"/experiments/{id}/pause")
                return "once"

            api.call("PATCH", f"/experiments/{id}", {"limits": {"concurrent": 2}})
            found = [probe.paired(play) for _ in range(RUNS)]
            count = len(api.call("GET", f"/experiments/{id}/league")["snapshots"])
    print_runs(f"A small search beside a league of up to {count:,} snapshots", {"played": found})


def objectives(scale: float) -> None:
    marks, rows = (round(500 * scale), round(5000 * scale)), []

    def both(job: dict[str, Any], step: int) -> dict[str, float]:
        x, y = job["params"]["x"], job["params"]["y"]
        return {"loss": x + y + 1 / step, "size": 1 - math.sqrt(x) + y}

    space = dict.fromkeys("xy", SPEC["space"]["x"])
    one = SPEC | {"space": space, "limits": {"trials": marks[-1]}}
    two = {key: one[key] for key in one if key != "metric"}
    two |= {"objectives": {"loss": "min", "size": "min"}}
    for name, spec in (("One", one), ("Two", two)):
        with scratch() as folder, engine_in(folder) as harness:
            opened_at = {}
            for jobs in training(harness, harness.engine.create(parse_spec(spec)), both):
                for job in jobs:
                    opened_at.setdefault(job["trial"], time.process_time())
        window = marks[0] * 4 // 5
        costs = (1000 * (opened_at[n - 1] - opened_at[n - 1 - window]) / window for n in marks)
        rows.append([name, *(f"{cost:.1f}" for cost in costs)])
    print_table("CPU ms a trial", ["Objectives", *(f"At {n:,} trials" for n in marks)], rows)


def history(scale: float) -> None:
    steps, names = round(200_000 * scale), ["loss", *(f"metric_{n}" for n in range(49))]
    spec = SPEC | {"max_steps": steps, "scheduler": "full", "limits": {"trials": 1}}
    with scratch() as folder:
        id = finished(folder, spec, lambda job, step: {name: random.random() for name in names})
        with deployment(4, STEP_SECONDS, home=folder) as (url, pid, _):
            probe, api, sizes = Probe(url), HttpConnection(url, "token"), []

            def count(body: IO[bytes]) -> None:
                """Saving the answer would keep the service's own disk busy."""
                sizes.append(sum(map(len, iter(lambda: body.read(2**20), b""))))

            def read() -> None:
                api.stream(f"/experiments/{id}/records?history=true", count)

            found = [probe.paired(read) for _ in range(RUNS)]
            peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print_runs(
        f"A history of {steps:,} steps is {sizes[0] / 1e6:.0f} MB, and the service peaks at "
        f"{int(peak) * 1024 / 1e6:.0f} MB",
        {"it is read": found},
    )


def waiting(scale: float) -> None:
    count = round(1500 * scale)
    with deployment(4, STEP_SECONDS) as (url, pid, _):
        api, service = HttpConnection(url, "token"), psutil.Process(pid)
        for _ in range(count):
            api.call("POST", "/experiments", SMALL | {"resources": {"gpus": 1}})
        time.sleep(3)
        print(f"\n{count:,} waiting experiments take {service.cpu_percent(10):.0f}% of a core")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (neighbours, league, objectives, history, waiting)}
    for wanted in [name for name in sys.argv[1:] if name != "tenth"] or parts:
        parts[wanted](0.1 if "tenth" in sys.argv else 1)
