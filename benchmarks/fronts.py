"""Error against training time on LCBench: the hypervolume that each method's front reaches.

Usage: python benchmarks/fronts.py FOLDER [--seeds 20]
"""

import argparse
import heapq
import itertools
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import moocore
import numpy as np
import optuna
from curves import STEPS, Task, read_tasks
from figures import differences, figure, print_table
from optuna_peer import suggest
from threadpoolctl import threadpool_limits

import rungway

WORKERS = 4
BUDGETS = (10, 25, 50)  # in full trainings
DEFAULT = "Rungway's default"
_Report = tuple[float, int, float, float]  # when, the step, the error, the seconds of training


def run_rungway(task: Task, seed: int, seconds: float, **changes: Any) -> list[_Report]:
    objectives = {"error": "min", "seconds": "min"}
    spec = {"objectives": objectives, "max_steps": STEPS, "space": task.space, "seed": seed}
    reports = rungway.simulate(spec | changes, task.curve, WORKERS, seconds)
    return [(r.time, r.step, r.value, r.metrics["seconds"]) for r in reports]


def run_optuna(
    task: Task, seed: int, seconds: float, sampler: Any, **options: Any
) -> list[_Report]:
    """Optuna has no pruning under several objectives, so every trial is trained in full."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler(seed=seed, **options), directions=["minimize"] * 2)
    reports: list[_Report] = []
    running: list[tuple[float, int, tuple[float, float]]] = []

    def start(now: float) -> None:
        trial = study.ask()
        errors, costs = zip(
            *task.curve({n: suggest(trial, n, entry) for n, entry in task.space.items()}),
            strict=True,
        )
        clock = list(itertools.accumulate(costs))
        reports.extend((now + t, at + 1, errors[at], t) for at, t in enumerate(clock))
        heapq.heappush(running, (now + clock[-1], trial.number, (errors[-1], clock[-1])))

    for _ in range(WORKERS):
        start(0)
    while running[0][0] <= seconds:
        now, number, values = heapq.heappop(running)
        study.tell(number, values)
        start(now)
    return reports


NSGA, TPE = optuna.samplers.NSGAIISampler, optuna.samplers.TPESampler
PEERS: dict[str, Callable[..., list[_Report]]] = {
    "Optuna NSGA-II": partial(run_optuna, sampler=NSGA),
    "the same with a population of 10": partial(run_optuna, sampler=NSGA, population_size=10),
    "Optuna TPE": partial(run_optuna, sampler=TPE),
}
METHODS = {
    DEFAULT: run_rungway,
    "ASHA, random sampling": partial(run_rungway, sampler="random"),
    **PEERS,
}


def hypervolume(task: Task, reports: list[_Report]) -> float:
    """The reference point is a typical configuration's error, and twice its time, each made 1."""
    errors = [task.regret(error) for *_, error, _ in reports]
    times = [seconds / (2 * task.full_cost) for *_, seconds in reports]
    return moocore.hypervolume(np.c_[errors, times], ref=[1, 1]) if reports else 0


def measure(name: str, task: Task, seed: int) -> dict[tuple[str, int], float]:
    """One search. A smaller budget is the start of it."""
    unit = task.full_cost / WORKERS
    own_seed = seed * 1000 + [each.key for each in read_tasks(task.folder)].index(task.key)
    with threadpool_limits(1):
        reports = METHODS[name](task, own_seed, max(BUDGETS) * unit)
    found = {}
    for budget in BUDGETS:
        within = [report for report in reports if report[0] <= budget * unit]
        found["fully trained", budget] = hypervolume(task, [r for r in within if r[1] == STEPS])
        found["any step", budget] = hypervolume(task, within)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="as for quality.py")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    if not (options.folder / "tasks.json").is_file():
        parser.error(f"{options.folder} has no tasks.json")
    tasks = [task for task in read_tasks(options.folder) if task.bench == "lcbench"]
    runs = list(itertools.product(METHODS, tasks, range(options.seeds)))
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(runs, pool.map(measure, *zip(*runs, strict=True)), strict=True))

    def by_seed(name: str, *column: object) -> list[float]:
        return [
            1000 * statistics.fmean(found[name, task, seed][column] for task in tasks)
            for seed in range(options.seeds)
        ]

    for kind in ("fully trained", "any step"):
        rows = [[name, *(figure(by_seed(name, kind, b)) for b in BUDGETS)] for name in METHODS]
        for row in rows:
            lead = differences(by_seed(DEFAULT, kind, 25), by_seed(row[0], kind, 50))
            row.append(figure(lead) if row[0] in PEERS else "")
        header = ["Method", *map(str, BUDGETS), "The default's 25 less its 50"]
        print_table(f"Hypervolume x 1000 of the results at: {kind}", header, rows)


if __name__ == "__main__":
    main()
