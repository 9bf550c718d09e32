"""Rungway's speed, beside Ray Tune's in the same run. docs/design/performance.md has the method.

Usage: python benchmarks/speed.py [trials] [reports] [fashion] [start] [scale]
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from contenders import RUNGWAY, Search, Timing, on_rungway, on_tune, scratch, service

from rungway.common.http import HttpConnection

Contender = Callable[[Search, Path], Timing]
REPEATS = 3
IDLE_SECONDS = 15  # between a running service's searches, in which it starts its spare processes
on_default_tune: Contender = partial(on_tune, tuned=False)


def measure(contender: Contender, search: Search) -> Timing:
    with scratch() as folder:
        return contender(search, folder)


def show(label: str, values: Sequence[float], unit: str) -> float:
    median = statistics.median(values)
    spread = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    print(f"  {label}: {median:.4g} {unit}{spread}", flush=True)
    return median


def race(
    ours: Search, theirs: Search, figure: Callable[[Search, Timing], float], unit: str
) -> float:
    """The two take turns, so that a drift in the machine's speed hits both."""
    rounds = [
        (figure(ours, measure(on_rungway, ours)), figure(theirs, measure(on_tune, theirs)))
        for _ in range(REPEATS)
    ]
    median = show("Rungway", [pair[0] for pair in rounds], unit)
    ratio = median / show("Ray Tune, tuned", [pair[1] for pair in rounds], unit)
    print(f"  ratio of the medians: {ratio:.3g}")
    return median


def trials() -> None:
    def rate(search: Search, timing: Timing) -> float:
        return search.trials / timing.seconds_searching

    print("No-op trials under ASHA, with checkpoints")
    usual = race(Search("nothing", 1000, 9), Search("nothing", 300, 9), rate, "trials/s")
    many, few = Search("nothing", 10_000, 9), Search("nothing", 12, 9)
    large = show("Rungway, 10,000 trials", [rate(many, measure(on_rungway, many))], "trials/s")
    print(f"  share of its rate at 1,000 trials: {large / usual:.0%}")
    show("Ray Tune, default", [rate(few, measure(on_default_tune, few))], "trials/s")


def reports() -> None:
    def rate(search: Search, timing: Timing) -> float:
        return search.trials * search.max_steps / timing.seconds_searching

    print("Reports from two long trials")
    race(Search("nothing", 2, 100_000, False), Search("nothing", 2, 2000, False), rate, "reports/s")


class _Step(NamedTuple):
    worker: str
    start: float
    end: float
    trial: str
    step: int


def fashion() -> None:
    print("An MLP on 10,000 Fashion-MNIST images, 40 trials under ASHA")
    for name, contender in (("Rungway", on_rungway), ("Ray Tune, tuned", on_tune)):
        runs = [_use_of_time(measure(contender, Search("fashion", 40, 9))) for _ in range(REPEATS)]
        for label, unit in runs[0]:
            show(f"{name}, {label}", [run[label, unit] for run in runs], unit)


def _use_of_time(timing: Timing) -> dict[tuple[str, str], float]:
    steps = [_Step(w, float(a), float(b), t, int(s)) for w, _, a, b, t, s in timing.ledger]
    workers = [
        list(group) for _, group in itertools.groupby(sorted(steps), lambda step: step.worker)
    ]
    # Until the last trial opens, a free worker can always be given a job.
    warm = max(own[0].start for own in workers)
    closing = max(step.start for step in steps if step.step == 1)
    end = max(step.end for step in steps)

    def training(since: float, until: float) -> float:
        return sum(max(0, min(step.end, until) - max(step.start, since)) for step in steps)

    switches = [
        (later.step > 1, 1000 * (later.start - earlier.end))
        for own in workers
        for earlier, later in itertools.pairwise(own)
        if earlier.trial != later.trial and later.start <= closing
    ]
    figures = {
        ("in the training loop", "%"): 100
        * training(warm, closing)
        / len(workers)
        / (closing - warm),
        ("idle tail", "worker-seconds"): len(workers) * (end - closing) - training(closing, end),
        ("an epoch", "s"): statistics.median(step.end - step.start for step in steps),
        ("whole search", "s"): timing.finished - timing.launched,
    }
    for label, resumes in (("lost per new trial", False), ("lost per pause and resume", True)):
        if gaps := [gap for is_resume, gap in switches if is_resume == resumes]:
            figures[label, "ms"] = statistics.mean(gaps)
    return figures


def start() -> None:
    def wait(_: Search, timing: Timing) -> float:
        return timing.first_result - timing.launched

    def help_seconds() -> float:
        began = time.time()
        subprocess.run([*RUNGWAY, "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.time() - began

    print("From the command to the first result")
    search = Search("nothing", 30, 9)
    race(search, search, wait, "s")
    for label, module in (("no-op", "on_rungway"), ("with torch", "with_torch")):
        search, waits = Search("nothing", 30, 9, module=module), []
        with scratch() as folder, service(folder):
            for _ in range(7):
                time.sleep(IDLE_SECONDS)
                waits.append(wait(search, on_rungway(search, folder)))
        show(f"Rungway, {label}, a service's first search", waits[:1], "s")
        show(f"Rungway, {label}, warm service", waits, "s")
    show("rungway --help", [help_seconds() for _ in range(7)], "s")


def scale() -> None:
    print("A search of 100,000 no-op trials")
    search = Search("nothing", 100_000, 9)
    with scratch() as folder, service(folder) as (url, pid):
        show("rate", [search.trials / on_rungway(search, folder).seconds_searching], "trials/s")
        connection = HttpConnection(url, (folder / "home/token").read_text())
        id = connection.call("GET", "/experiments")["items"][0]["id"]

        def milliseconds(query: str) -> float:
            began = time.perf_counter()
            page = connection.call("GET", f"/experiments/{id}/leaderboard?limit=10{query}")
            assert len(page["items"]) == 10
            return 1000 * (time.perf_counter() - began)

        for query in ("", "&by=best", "&step=1"):
            show(f"top 10 {query[1:]}".strip(), [milliseconds(query) for _ in range(20)], "ms")
        status = Path(f"/proc/{pid}/status").read_text()
        peak = next(int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)
        show("the service's peak memory", [peak * 1024 / 1e6], "MB")
        (driver,) = psutil.Process(pid).children()
        show("its Ray driver's memory", [driver.memory_info().rss / 1e6], "MB")


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (trials, reports, fashion, start, scale)}
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        sys.exit(f"there is no benchmark {min(unknown)!r}; use {', '.join(benchmarks)}")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
