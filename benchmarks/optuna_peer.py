"""Optuna's own samplers and pruners on simulated workers, through its ask and tell interface."""

import heapq
import warnings
from typing import Any

import optuna
from curves import STEPS, Task

from rungway.search.simulation.simulator import SimulationReport

_STOPS = (1, 3, 9, 27, STEPS)  # The pruners act nowhere else, so only these are reported.


def suggest(trial: optuna.Trial, name: str, entry: dict[str, Any]) -> float:
    suggest = trial.suggest_int if entry["type"] == "int" else trial.suggest_float
    return suggest(name, entry["low"], entry["high"], log=entry["log"])


def run_optuna(
    task: Task, seed: int, workers: int, seconds: float, sampler: str, pruner: str
) -> list[SimulationReport]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    samplers = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
    pruners = {
        "none": optuna.pruners.NopPruner(),
        "halving": optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=3),
        "hyperband": optuna.pruners.HyperbandPruner(1, STEPS, reduction_factor=3),
    }
    study = optuna.create_study(
        study_name=str(seed),  # Its Hyperband deals trials to brackets by this name.
        sampler=samplers[sampler](seed=seed),
        pruner=pruners[pruner],
    )
    reports: list[SimulationReport] = []
    running: list[tuple[float, int, int, optuna.Trial, list[tuple[float, float]]]] = []

    def train(now: float, trial: optuna.Trial, pairs: list[tuple[float, float]], done: int) -> None:
        stop, params = next(stop for stop in _STOPS if stop > done), trial.params
        for step, (loss, cost) in enumerate(pairs[done:stop], start=done + 1):
            now += cost
            reports.append(SimulationReport(now, trial.number, step, loss, params))
        heapq.heappush(running, (now, trial.number, stop, trial, pairs))

    def start(now: float) -> None:
        trial = study.ask()
        params = {name: suggest(trial, name, entry) for name, entry in task.space.items()}
        train(now, trial, task.curve(params), 0)

    for _ in range(workers):
        start(0)
    while running[0][0] <= seconds:
        now, _, step, trial, pairs = heapq.heappop(running)
        trial.report(pairs[step - 1][0], step)
        if step == STEPS:
            study.tell(trial, pairs[-1][0])
        elif trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            train(now, trial, pairs, step)
            continue
        start(now)
    return sorted(reports, key=lambda report: report.time)
