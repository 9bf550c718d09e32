"""How good a model each sampler finds when no trial is stopped early.

docs/design/performance.md has the method.

Usage: python benchmarks/full_trainings.py FOLDER [--seeds 20] [--keep FILE]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from comparison import Method, gather, parse_options, report
from curves import Task
from optuna_peer import run_optuna_trials

import rungway

FAMILIES = ("lcbench", "xgboost", "branin", "hartmann")
SHORT, LONG = 30, (100, 300)  # trials
Run = Callable[[Task, int, int, int], list[float]]


def run_rungway(task: Task, seed: int, workers: int, trials: int, **changes: Any) -> list[float]:
    """Train so many trials in full, and return their final losses in the order of their numbers."""

    def curve(params: dict[str, Any]) -> list[tuple[float, float]]:
        pairs = task.curve(params)
        return [(pairs[-1][0], sum(seconds for _, seconds in pairs))]

    spec = {"metric": "loss", "max_steps": 1, "space": task.space, "seed": seed}
    spec |= {"scheduler": "full", "limits": {"trials": trials}}
    reports = rungway.simulate(spec | changes, curve, workers)
    return [report.value for report in sorted(reports, key=lambda report: report.number)]


def short(run: Run, task: Task, seed: int) -> dict[str, float]:
    return {f"on {count}": task.regret(min(run(task, seed, count, SHORT))) for count in (1, 4)}


def long(run: Run, task: Task, seed: int) -> dict[str, float]:
    losses = run(task, seed, 4, max(LONG))
    return {f"of {trials}": task.regret(min(losses[:trials])) for trials in LONG}


RUNS: dict[str, Run] = {
    "the default": run_rungway,
    "forest": partial(run_rungway, sampler="forest"),
    "random": partial(run_rungway, sampler="random"),
    "Optuna TPE": partial(run_optuna_trials, sampler="tpe"),
}
METHODS = {
    **{name: Method(partial(short, run)) for name, run in RUNS.items()},
    "Optuna GP": Method(partial(short, partial(run_optuna_trials, sampler="gp")), is_slow=True),
    **{f"{name}, long": Method(partial(long, run), is_slow=True) for name, run in RUNS.items()},
}


def main() -> None:
    rows = gather(METHODS, parse_options(__doc__, METHODS, FAMILIES))
    pairs = [("the default", "Optuna TPE"), ("the default", "Optuna GP")]
    columns = {"on 1": "on 1", "on 4": "on 4"}
    report(f"Regret x 1000 after {SHORT} trials, on 1 and 4 workers", rows, columns, pairs, 1)
    pairs = [("the default, long", f"{peer}, long") for peer in ("Optuna TPE", "forest")]
    columns = {f"of {trials}": str(trials) for trials in LONG}
    report("Regret x 1000 after more trials, on 4 workers", rows, columns, pairs, 1)


if __name__ == "__main__":
    main()
