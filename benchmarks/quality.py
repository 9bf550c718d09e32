"""How good a model each method finds on real learning curves.

docs/design/performance.md has the method.

Usage: python benchmarks/quality.py FOLDER [--seeds 20] [--keep FILE]
"""

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from curves import STEPS, Task, read_tasks
from figures import differences, figure, print_table
from optuna_peer import run_optuna
from threadpoolctl import threadpool_limits

import rungway
from rungway.search.simulation.simulator import SimulationReport

WORKERS = 4
BUDGETS = (10, 25, 50)  # in full trainings
BENCHES = {"lcbench": "LCBench", "taskset": "TaskSet"}
DEFAULT, BASELINE = "Rungway's default", "ASHA, random sampling"


def run_rungway(
    task: Task, seed: int, workers: int, seconds: float, is_limit: bool = False, **changes: Any
) -> list[SimulationReport]:
    spec = {"metric": "loss", "max_steps": STEPS, "space": task.space, "seed": seed} | changes
    spec["limits"] = {"time": seconds} if is_limit else {}
    return rungway.simulate(spec, task.curve, workers, seconds)


class Method(NamedTuple):
    run: Callable[[Task, int, int, float], list[SimulationReport]]
    budgets: tuple[int, ...] = BUDGETS


METHODS = {
    DEFAULT: Method(run_rungway),
    "the same under limits.time": Method(partial(run_rungway, is_limit=True), (25,)),
    BASELINE: Method(partial(run_rungway, sampler="random")),
    "Random search": Method(partial(run_rungway, sampler="random", scheduler="full")),
    "Optuna TPE": Method(partial(run_optuna, sampler="tpe", pruner="none")),
    "Optuna TPE, Hyperband": Method(partial(run_optuna, sampler="tpe", pruner="hyperband")),
    "Optuna TPE, halving": Method(partial(run_optuna, sampler="tpe", pruner="halving")),
    "Optuna random, halving": Method(partial(run_optuna, sampler="random", pruner="halving")),
}


def measure(name: str, task: Task, seed: int) -> dict[str, Any]:
    """One search. A smaller budget is the start of it."""
    method, unit = METHODS[name], task.full_cost / WORKERS
    # Each task has its own seeds, or all would see the same random configurations.
    own_seed = seed * 1000 + [each.key for each in read_tasks(task.folder)].index(task.key)
    with threadpool_limits(1):
        reports = method.run(task, own_seed, WORKERS, max(method.budgets) * unit)
    row: dict[str, Any] = {"method": name, "task": task.key, "bench": task.bench, "seed": seed}
    for budget in method.budgets:
        within = [report for report in reports if report.time <= budget * unit]
        winner = min(within, key=lambda report: (-report.step, report.value))
        row[f"best {budget}"] = task.regret(min(report.value for report in within))
        row[f"winner {budget}"] = task.regret(winner.value)
    return row


def gather(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    kept = {}
    if options.keep.exists():
        rows = map(json.loads, options.keep.read_text().splitlines())
        kept = {(row["method"], row["task"], row["seed"]): row for row in rows}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    missing = []
    for name, seed, task in itertools.product(options.methods, seeds, read_tasks(options.folder)):
        if row := kept.get((name, task.key, seed)):
            yield row
        else:
            missing.append((name, task, seed))
    with ProcessPoolExecutor(options.jobs) as pool, options.keep.open("a") as file:
        for row in pool.map(measure, *zip(*missing, strict=True)) if missing else ():
            print(json.dumps(row), file=file, flush=True)
            yield row


def by_seed(rows: list[dict[str, Any]], method: str, bench: str, column: str) -> list[float]:
    """The regret times 1000, as the mean over the tasks for each seed."""
    own = [r for r in rows if (r["method"], r["bench"]) == (method, bench) and column in r]
    groups = itertools.groupby(sorted(own, key=lambda r: r["seed"]), key=lambda r: r["seed"])
    return [1000 * statistics.fmean(row[column] for row in group) for _, group in groups]


def report(rows: list[dict[str, Any]], methods: list[str]) -> None:
    cells = list(itertools.product(BENCHES, BUDGETS))
    header = ["Method", *(f"{BENCHES[bench]} {budget}" for bench, budget in cells)]
    for kind, title in (
        ("best", "the best value reported"),
        ("winner", "the leaderboard's winner"),
    ):
        series = {
            name: [by_seed(rows, name, bench, f"{kind} {budget}") for bench, budget in cells]
            for name in methods
        }
        if {DEFAULT, BASELINE} <= series.keys():
            paired = map(differences, series[DEFAULT], series[BASELINE])
            series["the default less that ASHA, paired"] = list(paired)
        table = [[name, *(figure(v) if v else "" for v in row)] for name, row in series.items()]
        print_table(f"Regret x 1000 of {title}", header, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds tasks.json, lcbench/ and taskset/")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--keep", type=Path, default=Path(os.devnull), help="a file of results to go on from"
    )
    options = parser.parse_args()
    if not (options.folder / "tasks.json").is_file():
        parser.error(f"{options.folder} has no tasks.json")
    if options.seeds < 2:
        parser.error("a standard error needs two seeds or more")
    report(list(gather(options)), options.methods)


if __name__ == "__main__":
    main()
