"""Tuning a real pipeline's own settings, and the accounts against the operating system's.

Usage: python benchmarks/pipeline.py [phases] [accounts]
"""

import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from contenders import WORKLOADS, scratch, served
from figures import figure, print_table

import rungway
from rungway.common.goals import Goals
from rungway.search.ranking.leaderboard import leaderboard_order
from rungway.spec.document import read_document

EXAMPLE = Path(__file__).parents[1] / "examples/pipeline"
SPEC = read_document((EXAMPLE / "spec.yaml").read_bytes())
GOALS = Goals.of(SPEC)
GRIDS, SEEDS, LIVE_SEEDS = 3, 20, 2
_Table = dict[str, dict[str, float]]  # the metrics of each configuration


def name_of(params: dict[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


def search(client: rungway.Client, **changes: Any) -> _Table:
    id = client.submit(SPEC | changes, folder=EXAMPLE)["id"]
    ended = client.wait(id)
    print(f"{ended['trials']} trials took {ended['seconds']:.0f} s", file=sys.stderr)
    return {name_of(record["params"]): record["metrics"] for record in client.records(id)}


def exhaust(client: rungway.Client) -> _Table:
    """One setting at a time, which spares the workers' restarts."""
    table: _Table = {}
    for cpus, threads in ((1, 1), (2, 1), (2, 2)):
        space = SPEC["space"] | {"cpus": cpus, "threads": threads}
        table |= search(client, sampler="grid", space=space, limits={"concurrent": 1})
    return table


def winner(table: _Table) -> str:
    names = [name for name, metrics in table.items() if GOALS.is_eligible(metrics)]
    return names[next(leaderboard_order(GOALS, [(1, table[name]) for name in names]))[0]]


def fastest(table: _Table) -> str:
    return max(
        filter(lambda n: GOALS.is_eligible(table[n]), table), key=lambda n: table[n]["throughput"]
    )


def replay(grids: list[_Table], seed: int, **changes: Any) -> _Table:
    """Each of its measurements is one that a grid made."""
    luck = random.Random(seed)

    def curve(params: dict[str, Any]) -> list[tuple[dict[str, float], float]]:
        return [(luck.choice(grids)[name_of(params)], 1)]

    reports = rungway.simulate(SPEC | {"seed": seed} | changes, curve, workers=1)
    return {name_of(report.params): dict(report.metrics) for report in reports}


def phases() -> None:
    with scratch() as folder, served(folder) as (client, _):
        grids = [exhaust(client) for _ in range(GRIDS)]
        live = [search(client, seed=seed) for seed in range(LIVE_SEEDS)]
    Path("build").mkdir(exist_ok=True)
    Path("build/pipeline.json").write_text(json.dumps({"grids": grids, "live": live}))
    judge(grids, live)


def judge(grids: list[_Table], live: list[_Table]) -> None:
    """Every pick is scored by the medians of the grids, since one measurement is noisy."""
    truth = {
        name: {metric: statistics.median(grid[name][metric] for grid in grids) for metric in own}
        for name, own in grids[0].items()
    }
    most, best = truth[fastest(truth)], truth[winner(truth)]
    print(f"\n{len(truth)} configurations, {sum(map(GOALS.is_eligible, truth.values()))} feasible.")
    print(f"The fastest: {fastest(truth)}, {most}\nThe winner: {winner(truth)}, {best}")

    def row(label: str, tables: list[_Table]) -> list[object]:
        columns = defaultdict(list)
        for table in tables:
            first, pick = truth[fastest(table)], truth[winner(table)]
            columns["first"].append(100 * first["throughput"] / most["throughput"])
            for name in GOALS.objectives:
                columns[name].append(100 * pick[name] / best[name])
        feasible = sum(GOALS.is_eligible(truth[winner(table)]) for table in tables)
        shown = (figure(values, 1) for values in columns.values())
        return [label, len(tables[0]), *shown, f"{feasible} of {len(tables)}"]

    rows = [
        row("the default, live", live),
        row("the default, replayed", [replay(grids, seed) for seed in range(SEEDS)]),
        row("random, replayed", [replay(grids, seed, sampler="random") for seed in range(SEEDS)]),
        row("one whole grid", grids),
    ]
    header = ["Search", "Measurements", "Phase 1: throughput", "Phase 2: throughput"]
    print_table("In % of the grids' best", [*header, "CPU seconds", "Feasible"], rows)


BURNERS: dict[str, dict[str, Any]] = {
    "a function": {"trial": {"function": "burn:main"}},
    "a command, with a child": {"trial": {"command": ["sh", "-c", "python burn.py; true"]}},
    "a recipe, packed": {"pack": 16, "limits": {"trials": 300}},
    "a recipe on two ranks": {"resources": {"ranks": 2}, "parallel": {"data": 2}},
}


def reaped_by_actors(pid: int) -> float:
    """The kernel's count for every worker process that has ended, with all its descendants."""
    actors = [p for p in psutil.Process(pid).children(True) if p.name().startswith("ray::Actor")]
    return sum(sum(actor.cpu_times()[2:4]) for actor in actors)


def accounts() -> None:
    def rows() -> Iterator[list[object]]:
        for name, changes in BURNERS.items():
            spec = {"metric": "val_loss", "max_steps": 27, "limits": {"trials": 16}}
            spec |= {"scheduler": "full", "trial": {"recipe": {"model": "mlp", "data": "digits"}}}
            spec |= {"space": {"lr": {"type": "float", "low": 1e-3, "high": 1e-2}}}
            with scratch() as folder, served(folder) as (client, pid):
                id = client.submit(spec | changes, folder=WORKLOADS)["id"]
                total = client.wait(id)["usage"]["cpu_seconds"]
                while any(node["holders"] for node in client.cluster()["nodes"]):
                    time.sleep(0.2)
                time.sleep(3)  # for the workers to exit
                counted = reaped_by_actors(pid)
                of_trials = sum(record["usage"]["cpu_seconds"] for record in client.records(id))
            amounts = (f"{amount:.1f}" for amount in (of_trials, total, counted))
            yield [name, *amounts, f"{total / counted - 1:+.1%}"]

    print_table("CPU seconds", ["Trials", "Theirs", "In all", "The kernel's", "Error"], rows())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (phases, accounts)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
