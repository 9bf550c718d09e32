"""Optuna's own samplers and pruners on simulated workers, through its ask and tell interface."""

import heapq
import warnings
from typing import Any

import optuna
from curves import Task

from rungway.search.simulation.simulator import SimulationReport

_STOPS = (1, 3, 9, 27)  # The pruners act nowhere else, so only these are reported.
_SAMPLERS = {
    "tpe": optuna.samplers.TPESampler,
    "gp": optuna.samplers.GPSampler,
    "random": optuna.samplers.RandomSampler,
}


def suggest(trial: optuna.Trial, name: str, entry: dict[str, Any]) -> Any:
    if entry["type"] == "choice":
        return trial.suggest_categorical(name, entry["values"])
    suggest = trial.suggest_int if entry["type"] == "int" else trial.suggest_float
    return suggest(name, entry["low"], entry["high"], log=entry["log"])


def _configure(trial: optuna.Trial, task: Task) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, entry in task.space.items():
        if all(params[other] in values for other, values in entry.get("when", {}).items()):
            params[name] = suggest(trial, name, entry)
    return params


def _new_study(task: Task, seed: int, sampler: str, pruner: str) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    pruners = {
        "none": optuna.pruners.NopPruner(),
        "halving": optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=3),
        "hyperband": optuna.pruners.HyperbandPruner(1, task.steps, reduction_factor=3),
    }
    return optuna.create_study(
        study_name=str(seed),  # Its Hyperband deals trials to brackets by this name.
        sampler=_SAMPLERS[sampler](seed=seed),
        pruner=pruners[pruner],
    )


def run_optuna_trials(
    task: Task, seed: int, workers: int, trials: int, sampler: str
) -> list[float]:
    """Train so many trials in full, and return their final losses in the order of their numbers."""
    study, losses, now = _new_study(task, seed, sampler, "none"), [], 0.0
    running: list[tuple[float, int]] = []
    for number in range(trials):
        if len(running) == workers:
            now, ended = heapq.heappop(running)
            study.tell(ended, losses[ended])
        pairs = task.curve(_configure(study.ask(), task))
        losses.append(pairs[-1][0])
        heapq.heappush(running, (now + sum(cost for _, cost in pairs), number))
    return losses


def run_optuna(
    task: Task, seed: int, workers: int, seconds: float, sampler: str, pruner: str
) -> list[SimulationReport]:
    study = _new_study(task, seed, sampler, pruner)
    stops = [*(stop for stop in _STOPS if stop < task.steps), task.steps]
    reports: list[SimulationReport] = []
    running: list[tuple[float, int, int, optuna.Trial, list[tuple[float, float]]]] = []

    def train(now: float, trial: optuna.Trial, pairs: list[tuple[float, float]], done: int) -> None:
        stop, params = next(stop for stop in stops if stop > done), trial.params
        for step, (loss, cost) in enumerate(pairs[done:stop], start=done + 1):
            now += cost
            reports.append(SimulationReport(now, trial.number, step, loss, params))
        heapq.heappush(running, (now, trial.number, stop, trial, pairs))

    def start(now: float) -> None:
        trial = study.ask()
        train(now, trial, task.curve(_configure(trial, task)), 0)

    for _ in range(workers):
        start(0)
    while running[0][0] <= seconds:
        now, _, step, trial, pairs = heapq.heappop(running)
        trial.report(pairs[step - 1][0], step)
        if step == task.steps:
            study.tell(trial, pairs[-1][0])
        elif trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            train(now, trial, pairs, step)
            continue
        start(now)
    return sorted(reports, key=lambda report: report.time)
