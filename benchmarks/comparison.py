"""Runs methods on the same tasks and seeds, and prints their regrets with paired differences."""

import argparse
import itertools
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from curves import FAMILIES, Task, read_tasks
from figures import differences, figure, print_table
from threadpoolctl import threadpool_limits

Row = dict[str, Any]


class Method(NamedTuple):
    run: Callable[[Task, int], dict[str, float]]
    """Runs a search with a seed, and returns its regrets by column."""
    is_slow: bool = False
    """Whether each seed takes only one of a family's tasks, in turn."""


def parse_options(description: str, methods: Iterable[str], families: Sequence[str]) -> Any:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds tasks.json and the curves")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=list(methods), default=list(methods))
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--keep", type=Path, default=Path(os.devnull), help="a file of results to go on from"
    )
    options = parser.parse_args()
    if not (options.folder / "tasks.json").is_file():
        parser.error(f"{options.folder} has no tasks.json")
    if options.seeds < 2:
        parser.error("a standard error needs two seeds or more")
    return options


def _measure(methods: Mapping[str, Method], name: str, task: Task, seed: int) -> Row:
    # Each task has its own seeds, or all would see the same random configurations.
    own_seed = seed * 1000 + read_tasks(task.folder).index(task)
    with threadpool_limits(1):
        regrets = methods[name].run(task, own_seed)
    return {"method": name, "task": task.key, "bench": task.bench, "seed": seed} | regrets


def gather(methods: Mapping[str, Method], options: Any) -> list[Row]:
    """Run the searches that `--keep` does not hold yet, and return a row for each."""
    kept = {}
    if options.keep.exists():
        stored = map(json.loads, options.keep.read_text().splitlines())
        kept = {(row["method"], row["task"], row["seed"]): row for row in stored}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    rows, missing, tasks = [], [], read_tasks(options.folder)
    for seed, name, family in itertools.product(seeds, options.methods, options.families):
        own = [task for task in tasks if task.bench == family]
        for task in [own[seed % len(own)]] if methods[name].is_slow else own:
            if row := kept.get((name, task.key, seed)):
                rows.append(row)
            else:
                missing.append((name, task, seed))
    with ProcessPoolExecutor(options.jobs) as pool, options.keep.open("a") as file:
        for row in pool.map(partial(_measure, methods), *zip(*missing, strict=True)):
            print(json.dumps(row), file=file, flush=True)
            rows.append(row)
    return rows


def _regrets(
    rows: list[Row], method: str, family: str, column: str
) -> dict[tuple[int, str], float]:
    own = (r for r in rows if (r["method"], r["bench"]) == (method, family) and column in r)
    return {(row["seed"], row["task"]): 1000 * row[column] for row in own}


def _by_seed(regrets: Mapping[tuple[int, str], float], among: Iterable[Any]) -> list[float]:
    groups = defaultdict(list)
    for seed, task in sorted(among):
        groups[seed].append(regrets[seed, task])
    return list(map(statistics.fmean, groups.values()))


def report(
    title: str,
    rows: list[Row],
    columns: Mapping[str, str],
    pairs: Iterable[tuple[str, str]] = (),
    digits: int = 0,
) -> None:
    """Print each method's regret x 1000, as the mean over seeds of each seed's mean over tasks.

    `columns` gives each column's heading. A pair is compared on the searches that both ran.
    """
    methods = dict.fromkeys(row["method"] for row in rows if row.keys() & columns.keys())
    families = [family for family in FAMILIES if any(row["bench"] == family for row in rows)]
    cells = list(itertools.product(families, columns))
    table = []
    for name in methods:
        found = (_regrets(rows, name, *cell) for cell in cells)
        table.append([name, *(figure(_by_seed(r, r), digits) if r else "" for r in found)])
    for one, other in (pair for pair in pairs if set(pair) <= methods.keys()):
        table.append([f"{one} minus {other}, paired"])
        for cell in cells:
            ours, theirs = _regrets(rows, one, *cell), _regrets(rows, other, *cell)
            both = ours.keys() & theirs.keys()
            gaps = differences(_by_seed(ours, both), _by_seed(theirs, both))
            table[-1].append(figure(gaps, digits) if gaps else "")
    header = [f"{FAMILIES[family].title} {columns[column]}".strip() for family, column in cells]
    print_table(title, ["Method", *header], table)
