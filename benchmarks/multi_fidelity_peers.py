"""Syne Tune's ASHA-CQR and SMAC's multi-fidelity facade, on simulated workers.

Both run their own code with their default settings.
"""

import datetime
import heapq
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

from curves import Task

from rungway.search.simulation.simulator import SimulationReport


def _syne_tune_space(task: Task) -> dict[str, Any]:
    from syne_tune import config_space as domains

    def domain(entry: dict[str, Any]) -> Any:
        if entry["type"] == "choice":
            return domains.choice(entry["values"])
        name = "log" * entry["log"] + ("randint" if entry["type"] == "int" else "uniform")
        return getattr(domains, name)(entry["low"], entry["high"])

    return {name: domain(entry) for name, entry in task.space.items()}


def run_cqr(task: Task, seed: int, workers: int, seconds: float) -> list[SimulationReport]:
    """Syne Tune has no conditions, so it also samples the parameters that are not used."""
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    logging.disable(logging.WARNING)
    scheduler = ASHACQR(_syne_tune_space(task), "loss", "step", task.steps, random_seed=seed)
    reports: list[SimulationReport] = []
    running: list[tuple[float, int, int]] = []  # when a step ends, the trial and that step
    trials: list[tuple[Any, list[tuple[float, float]]]] = []

    def start(now: float) -> None:
        trial = Trial(len(trials), scheduler.suggest().config, datetime.datetime.now())
        scheduler.on_trial_add(trial)
        used = {
            name: trial.config[name]
            for name, entry in task.space.items()
            if all(trial.config[other] in wanted for other, wanted in entry.get("when", {}).items())
        }
        trials.append((trial, pairs := task.curve(used)))
        heapq.heappush(running, (now + pairs[0][1], trial.trial_id, 1))

    for _ in range(workers):
        start(0)
    while running[0][0] <= seconds:
        now, number, step = heapq.heappop(running)
        trial, pairs = trials[number]
        reports.append(SimulationReport(now, number, step, pairs[step - 1][0], trial.config))
        decision = scheduler.on_trial_result(trial, {"loss": reports[-1].value, "step": step})
        if decision == "CONTINUE" and step < task.steps:
            heapq.heappush(running, (now + pairs[step][1], number, step + 1))
        else:
            scheduler.on_trial_remove(trial)
            start(now)
    return reports


def _smac_space(task: Task, seed: int) -> Any:
    import ConfigSpace

    space = ConfigSpace.ConfigurationSpace(seed=seed)
    for name, entry in task.space.items():
        if entry["type"] == "choice":
            space.add(ConfigSpace.Categorical(name, entry["values"]))
        else:
            kind = ConfigSpace.Integer if entry["type"] == "int" else ConfigSpace.Float
            space.add(kind(name, (entry["low"], entry["high"]), log=entry["log"]))
        for other, wanted in entry.get("when", {}).items():
            space.add(ConfigSpace.InCondition(space[name], space[other], wanted))
    return space


def run_smac(task: Task, seed: int, workers: int, seconds: float) -> list[SimulationReport]:
    """A configuration that SMAC gives a larger budget goes on from where it was, at no cost."""
    from smac import MultiFidelityFacade, Scenario
    from smac.runhistory import TrialValue

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    reports: list[SimulationReport] = []
    running: list[tuple[float, int, Any, float]] = []
    trained: dict[Any, tuple[int, int]] = {}  # each configuration's number and steps

    def start(now: float, worker: int) -> None:
        asked = smac.ask()
        params, stop = dict(asked.config), round(asked.budget)
        number, done = trained.get(asked.config, (len(trained), 0))
        pairs = task.curve(params)
        for step, (loss, cost) in enumerate(pairs[done:stop], start=done + 1):
            now += cost
            reports.append(SimulationReport(now, number, step, loss, params))
        trained[asked.config] = number, max(stop, done)
        heapq.heappush(running, (now, worker, asked, pairs[stop - 1][0]))

    with tempfile.TemporaryDirectory() as folder:
        scenario = Scenario(
            _smac_space(task, seed),
            output_directory=Path(folder),
            deterministic=True,
            n_trials=10_000,
            min_budget=1,
            max_budget=task.steps,
            seed=seed,
        )
        smac = MultiFidelityFacade(scenario, lambda config, seed, budget: 0, logging_level=False)
        for worker in range(workers):
            start(0, worker)
        while running[0][0] <= seconds:
            now, worker, asked, loss = heapq.heappop(running)
            smac.tell(asked, TrialValue(loss), save=False)
            start(now, worker)
    return sorted(reports, key=lambda report: report.time)
