"""The service under load. All is real but Ray and the training: workers are threads that sleep.

Usage: python benchmarks/load.py [workers] [tenth] [memory]
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import queue
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from contenders import scratch
from figures import print_table

from rungway.common.http import HttpConnection, Unreachable
from rungway.common.protocol import Launch
from rungway.common.storage import open_storage
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.process.energy import EnergyShare
from rungway.trainers.process.meter import Meter
from rungway.wire import ENDED

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

SPEC = {
    "metric": "loss",
    "max_steps": 27,
    "space": {"x": {"type": "float", "low": 0, "high": 1}},
    "trial": {"function": "train:main"},
    "sampler": "random",
}
_context = multiprocessing.get_context("spawn")


class PretendRay:
    """Places every worker at once, on nodes of four CPUs."""

    scratch, log = None, ""

    def __init__(self, workers: int, launches: Any) -> None:
        self.notices: Any = queue.SimpleQueue()
        self._launches = launches
        nodes = [{"id": f"n{n}", "address": "", "cpus": 4, "gpus": 0} for n in range(workers // 4)]
        self.notices.put({"kind": "nodes", "nodes": nodes})

    def send(self, command: Any) -> None:
        if command["kind"] == "adopt":
            self.notices.put({"kind": "adopted", "workers": []})
        elif command["kind"] == "start":
            launch, placements = command["launch"], [(node, "") for node in command["nodes"]]
            self.notices.put(launch | command | {"kind": "placed", "placements": placements})
            self._launches.put(launch)
        elif command["kind"] == "stop":
            self.notices.put(command | {"kind": "exited", "cause": "left", "blame": False})

    def hear_of(self, exits: Any) -> None:
        while True:
            self.notices.put(
                {"kind": "exited", "worker": exits.get(), "cause": "left", "blame": True}
            )


def serve(env: dict[str, str], workers: int, urls: Any, launches: Any, exits: Any) -> None:
    from rungway.common.settings import read_settings
    from rungway.service.cluster.allocator import Allocator
    from rungway.service.daemon import tune_interpreter
    from rungway.service.server import Server, listen

    logging.basicConfig()
    tune_interpreter()
    settings, ray = read_settings(env), PretendRay(workers, launches)
    server = Server(settings, "token", listen("127.0.0.1", 0))
    server.build_routes()
    server.engine.activate_all()
    gc.freeze()
    Allocator(server.engine, ray, settings, server.url, "").start()
    urls.put(server.url)
    ray.hear_of(exits)


def pretend_to_train(launch: Launch, step_seconds: float, exits: Any) -> None:
    meter = Meter(EnergyShare([], Path()))
    link = JobChannel(launch, open_storage(launch["storage_url"]), OutageRetry(launch), meter)
    while job := link.wait_for_job():
        for step in range(job["start_step"] + 1, job["stop_step"] + 1):
            time.sleep(step_seconds * random.uniform(0.5, 1.5))
            report = {"step": step, "metrics": {"loss": job["params"]["x"] + 1 / step}}
            report["matches"] = [
                {"opponent": each["trial"], "opponent_step": each["step"]}
                | {"wins": random.randint(2, 8), "draws": 0, "losses": random.randint(1, 7)}
                for each in job.get("opponents", ())
            ]
            if step < job["stop_step"]:
                link.report(report)
        name = f"trial{job['trial']}-attempt{job['attempt']}-step{step}"
        outcome = "completed" if step == launch["spec"]["max_steps"] else "reached"
        link.end(report | {"checkpoint": {"name": name, "size": 1}}, {"outcome": outcome})
    link._call_lock.acquire()  # In place of the process's exit, which would end its heartbeats.
    exits.put(launch["worker"])


def run_workers(step_seconds: float, launches: Any, exits: Any, line: Any) -> None:
    """Sends the calls that were timed since it was last asked."""
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)  # A worker reads its own output back.
    calls: list[tuple[str, float]] = []
    exchange = HttpConnection._request

    def timed(*arguments: Any) -> Any:
        began, kind = (
            time.perf_counter(),
            "worker" if b'"updates": []' not in arguments[3] else "idle",
        )
        try:
            return exchange(*arguments)
        except Unreachable:
            kind = "error"
            raise
        finally:
            calls.append((kind, time.perf_counter() - began))

    def start_each() -> None:
        while launch := launches.get():
            threading.Thread(target=pretend_to_train, args=[launch, step_seconds, exits]).start()

    HttpConnection._request = timed
    threading.Thread(target=start_each).start()
    while line.recv():
        line.send([calls.pop() for _ in range(len(calls))])


@contextlib.contextmanager
def deployment(
    workers: int, step_seconds: float, database_url: str = "", home: Path | None = None
) -> Iterator[tuple[str, int, Any]]:
    urls, launches, exits = (_context.Queue() for _ in range(3))
    line, theirs = _context.Pipe()
    with scratch() as folder:
        env = {"RUNGWAY_HOME": str(home or folder), "RUNGWAY_DATABASE_URL": database_url}
        processes = [
            _context.Process(target=serve, args=[env, workers, urls, launches, exits]),
            _context.Process(target=run_workers, args=[step_seconds, launches, exits, theirs]),
        ]
        try:
            for process in processes:
                process.start()
            yield urls.get(), processes[0].pid, lambda: line.send(True) or line.recv()
        finally:
            for process in processes:
                process.kill()


def workers(
    count: int = 500, readers: int = 10, step_seconds: float = 5, seconds: int = 60
) -> None:
    from postgres import Postgres

    with (
        contextlib.closing(Postgres()) as postgres,
        deployment(count, step_seconds, postgres.new_database()) as (url, _, take_calls),
    ):
        api = HttpConnection(url, "token")
        created = api.call("POST", "/experiments", SPEC | {"limits": {"time": "24h"}})
        path = f"/experiments/{created['id']}"
        while api.call("GET", path)["counts"]["running"] < count:
            time.sleep(1)
        early, before, calls, end = (
            take_calls(),
            api.call("GET", path),
            [],
            time.monotonic() + seconds,
        )

        def read() -> None:
            own = HttpConnection(url, "token")
            while time.monotonic() < end:
                began, kind = time.perf_counter(), "reader"
                try:
                    own.call("GET", f"{path}/leaderboard?limit=10")
                except Unreachable:
                    kind = "error"
                calls.append((kind, time.perf_counter() - began))
                time.sleep(0.5)

        threads = [threading.Thread(target=read) for _ in range(readers)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
        calls += take_calls()
        after = api.call("GET", path)
    times = defaultdict(list)
    for kind, elapsed in calls:
        times[kind].append(1000 * elapsed)
    errors = Counter(kind for kind, _ in [*early, *calls])["error"]
    print_table(
        f"{after['counts']['running']} workers and {readers} readers for {seconds} s: "
        f"{(after['steps'] - before['steps']) / seconds:.0f} reports/s stored, "
        f"{(after['trials'] - before['trials']) / seconds:.0f} trials/s, {errors} 5xx or timeouts",
        ["Caller", "Calls/s", "Median ms", "99th percentile"],
        (
            [kind, round(len(times[kind]) / seconds), *(round(q[n]) for n in (49, 98))]
            for kind in ("worker", "reader")
            if (q := statistics.quantiles(times[kind], n=100))
        ),
    )


def resident_megabytes(size: int, marks: tuple[int, ...]) -> Iterator[int]:
    """After so many trials in all, in experiments of `size`."""
    with deployment(4, 0) as (url, pid, _):
        api, done, left = HttpConnection(url, "token"), 0, list(marks)
        while left:
            spec = SPEC | {"max_steps": 9, "limits": {"trials": size}}
            experiment = api.call("POST", "/experiments", spec)
            while experiment["state"] not in ENDED:
                time.sleep(0.5)
                experiment = api.call("GET", f"/experiments/{experiment['id']}")
                if left and done + experiment["trials"] >= left[0]:
                    del left[0]
                    yield round(psutil.Process(pid).memory_info().rss / 1e6)
            assert experiment["state"] == "finished", experiment["reason"]
            done += size


def memory() -> None:
    marks = (10_000, 25_000, 50_000, 75_000, 100_000)
    print_table(
        "The service's resident MB on SQLite, by trials so far",
        ["Experiments of", *(f"{mark:,}" for mark in marks)],
        ([f"{size:,} trials", *resident_megabytes(size, marks)] for size in (2500, 100_000)),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (workers, memory)}
    parts["tenth"] = lambda: workers(count=52, readers=1, seconds=30)
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
