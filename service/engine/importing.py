"""Adds trials that ran elsewhere to an experiment, as if its own scheduler had let them through."""

from collections.abc import Sequence
from typing import Any, Literal

from rungway.common.protocol import Suggestions
from rungway.search.events import Opened, Promoted, Result, Stopped, Terminated
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.validation import check_metric_names, check_notes, check_suggestions
from rungway.service.errors import Conflict, Invalid
from rungway.service.store.rows import TrialRow
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter
from rungway.wire import Metrics, to_value

_ORIGIN = "imported"


class PastTrial(Suggestions):
    """A trial that has ended. `steps` has the metrics of each step, from the first."""

    number: int
    state: Literal["completed", "stopped", "failed"]
    reason: str | None
    steps: list[Metrics]
    notes: dict[str, Any]


def import_trials(
    writer: StoreWriter, experiment: ExperimentController, trials: Sequence[PastTrial]
) -> None:
    """Add the trials whose numbers are new. They must follow on from those that are there."""
    spec, first = experiment.spec, experiment.search.opened
    if not (spec.trial.objective or spec.trial.external) or spec.repeats > 1 or spec.finals:
        raise Conflict("trials can be imported only into a plain search, objective or external")
    if spec.scheduler.name not in ("asha", "full") or spec.trial.resumable:
        raise Conflict("trials can be imported only under a scheduler that never pauses them")
    new = [trial for trial in trials if trial["number"] >= first]
    if [trial["number"] for trial in new] != list(range(first, first + len(new))):
        raise Conflict(f"the next trial has the number {first}, and the others must follow it")
    for trial in new:
        check_suggestions(Suggestions(params=trial["params"], space=trial["space"]))
        check_notes(trial["notes"])
        check_metric_names({name for metrics in trial["steps"] for name in metrics})
        if len(trial["steps"]) >= spec.max_steps + (trial["state"] == "completed"):
            raise Invalid(f"trial {trial['number']} has too many steps for max_steps")
    for trial in new:
        _add(writer, experiment, trial)
    experiment.adopt_declared()


def _add(writer: StoreWriter, experiment: ExperimentController, past: PastTrial) -> None:
    spec, runner, number = experiment.spec, experiment.runner, past["number"]
    steps = [{name: to_value(float(v)) for name, v in each.items()} for each in past["steps"]]
    trial = TrialRow(experiment.row.id, number, past["params"], _ORIGIN, None)
    trial.step = trial.rank_step = len(steps)
    trial.state, trial.notes = past["state"], past["notes"] or None
    trial.reason = past["reason"] and storable(past["reason"])[:500]
    trial.metrics = {name: value for each in steps for name, value in each.items()}
    if trial.state == "completed" and not all(name in trial.metrics for name in spec.goals.names):
        trial.state, trial.reason = "failed", "it lacks the value of a goal"
    elif trial.state == "completed" and spec.goals.diverged(trial.metrics):
        trial.state, trial.reason = "diverged", "its value is not finite"
    elif trial.state == "completed":
        trial.rank_step = spec.max_steps
    scores = [
        spec.goals.score(spec.metric, each) if spec.goals.is_eligible(each) else None
        for each in steps
    ]
    trial.score = scores[-1] if scores and trial.state in ("completed", "stopped") else None
    ranked = ((score, step) for step, score in enumerate(scores, 1) if score is not None)
    trial.best_score, trial.best_step = min(ranked, default=(None, None))

    runner.record(Opened(number, trial.params, experiment.search.first_stop(0), _ORIGIN))
    writer.add(trial)
    runner.record_suggestions(trial, past)
    if steps:
        writer.add_results(trial, list(zip(range(1, len(steps) + 1), steps, scores, strict=True)))
    _replay(experiment, trial, steps)


def _replay(experiment: ExperimentController, trial: TrialRow, steps: Sequence[Metrics]) -> None:
    """Show the search the trial's value at each rung that it got to, and then its end."""
    runner, search, number = experiment.runner, experiment.search, trial.number
    goals, is_pruned = experiment.spec.goals, trial.state == "stopped"
    while (stop := search.underway[number]) < trial.step + is_pruned:
        if experiment.spec.metric not in steps[stop - 1] or goals.diverged(steps[stop - 1]):
            break
        runner.record(Result(number, stop, "reached", steps[stop - 1]))
        if is_pruned and search.first_stop(stop) > trial.step:
            runner.record(Stopped(number, trial.reason or ""))
            return
        runner.record(Promoted(number, search.first_stop(stop)))
    if trial.state == "completed":
        runner.record(Result(number, trial.step, "completed", trial.metrics))
    else:  # It ranks last, but old failures must not count towards `limits.failures`.
        runner.record(Terminated(number, trial.step, trial.reason or ""))
