"""How good a model each method finds on real learning curves, with early stopping.

docs/design/performance.md has the method.

Usage: python benchmarks/quality.py FOLDER [--seeds 20] [--keep FILE]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from comparison import Method, gather, parse_options, report
from curves import Task
from multi_fidelity_peers import run_cqr, run_smac
from optuna_peer import run_optuna

import rungway
from rungway.search.simulation.simulator import SimulationReport

WORKERS = 4
BUDGETS = (10, 25)  # in full trainings
FAMILIES = ("lcbench", "taskset", "xgboost", "deberta", "imagenet")
DEFAULT, BASELINE = "the default", "ASHA, random sampling"
FIXED = {"name": "asha", "eta": 3}


def run_rungway(
    task: Task, seed: int, workers: int, seconds: float, is_limit: bool = False, **changes: Any
) -> list[SimulationReport]:
    spec = {"metric": "loss", "max_steps": task.steps, "space": task.space, "seed": seed} | changes
    spec["limits"] = {"time": seconds} if is_limit else {}
    return rungway.simulate(spec, task.curve, workers, seconds)


def measure(
    run: Callable[..., list[SimulationReport]],
    task: Task,
    seed: int,
    budgets: tuple[int, ...] = BUDGETS,
    **settings: Any,
) -> dict[str, float]:
    """Run one search. A smaller budget is the start of it."""
    unit, regrets = task.full_cost / WORKERS, {}
    reports = run(task, seed, WORKERS, max(budgets) * unit, **settings)
    for budget in budgets:
        within = [report for report in reports if report.time <= budget * unit]
        winner = min(within, key=lambda report: (-report.step, report.value))
        regrets[f"best {budget}"] = task.regret(min(report.value for report in within))
        regrets[f"winner {budget}"] = task.regret(winner.value)
    return regrets


ours, optunas = partial(measure, run_rungway), partial(measure, run_optuna)
METHODS = {
    DEFAULT: Method(ours),
    "the same under limits.time": Method(partial(ours, budgets=(25,), is_limit=True), True),
    "ASHA, forest": Method(partial(ours, sampler="forest", scheduler=FIXED)),
    BASELINE: Method(partial(ours, sampler="random", scheduler=FIXED)),
    "Random search": Method(partial(ours, sampler="random", scheduler="full")),
    "Optuna TPE": Method(partial(optunas, sampler="tpe", pruner="none")),
    "Optuna TPE, Hyperband": Method(partial(optunas, sampler="tpe", pruner="hyperband")),
    "Optuna random, halving": Method(partial(optunas, sampler="random", pruner="halving")),
    # It takes half a second for each proposal.
    "Syne Tune ASHA-CQR": Method(partial(measure, run_cqr, budgets=(10,)), is_slow=True),
    "SMAC multi-fidelity": Method(partial(measure, run_smac), is_slow=True),
}


def main() -> None:
    rows = gather(METHODS, parse_options(__doc__, METHODS, FAMILIES))
    peers = (BASELINE, "ASHA, forest", "Syne Tune ASHA-CQR", "SMAC multi-fidelity")
    for kind, title in (("best", "the best value reported"), ("winner", "the winner")):
        columns = {f"{kind} {budget}": str(budget) for budget in BUDGETS}
        report(f"Regret x 1000 of {title}", rows, columns, [(DEFAULT, peer) for peer in peers])


if __name__ == "__main__":
    main()
