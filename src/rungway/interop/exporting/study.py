"""Exporting to an Optuna study in SQLite, which optuna-dashboard opens."""

import datetime
from pathlib import Path

import optuna
import sqlalchemy as sa
from optuna.distributions import (
    BaseDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from rungway import wire
from rungway.client import Client
from rungway.common.goals import Goals
from rungway.search.samplers.optuna_distributions import distributions_of, labelled
from rungway.spec.experiment import load_spec

# A trial that stopped short is pruned, so that Optuna's best is among the fully trained.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL, "diverged": TrialState.FAIL}


def write(client: Client, experiment: wire.Experiment, path: Path) -> None:
    spec, records = (
        load_spec(experiment["spec"]),
        list(client.records(experiment["id"], history=True)),
    )
    space = distributions_of(spec, (record["params"] for record in records))
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.RDBStorage(
        sa.URL.create("sqlite", database=str(path)).render_as_string()
    )
    # Optuna commits each trial. Syncing each is wasted, as the file is temporary until complete.
    sa.event.listen(storage.engine, "checkout", lambda to, *_: to.execute("pragma synchronous=0"))
    study = optuna.create_study(
        storage=storage,
        study_name=f"{spec.name} ({experiment['id']})",
        directions=[
            "minimize" if mode == "min" else "maximize" for mode in spec.goals.objectives.values()
        ],
    )
    study.set_user_attr("spec", experiment["spec"])
    study.add_trials(_trial(record, spec.goals, space, experiment) for record in records)
    storage.engine.dispose()


def _trial(
    record: wire.Record,
    goals: Goals,
    space: dict[str, BaseDistribution],
    experiment: wire.Experiment,
) -> FrozenTrial:
    metric, metrics = next(iter(goals.objectives)), record["metrics"]
    is_whole = goals.objectives.keys() <= metrics.keys()
    curve = {
        r["step"]: float(r["metrics"][metric]) for r in record["history"] if metric in r["metrics"]
    }
    state = _STATES.get(record["state"], TrialState.PRUNED)
    if not is_whole and state == TrialState.COMPLETE:
        state = TrialState.FAIL
    has_value = is_whole and state != TrialState.FAIL
    notes = ("id", "state", "step", "origin", "parent", "reason")
    trial = optuna.trial.create_trial(
        state=state,
        values=[float(metrics[name]) for name in goals.objectives] if has_value else None,
        constraints={"bounds": goals.violation(metrics)} if goals.constraints else None,
        params=labelled(record["params"]),
        distributions={name: space[name] for name in record["params"]},
        intermediate_values=curve,
        user_attrs={
            name: value for name, value in record.items() if name in notes and value is not None
        }
        | {f"metrics.{name}": value for name, value in record["metrics"].items()},
    )
    times = [
        t for a in record["attempts"] for t in (a["started_at"], a["started_at"] + a["seconds"])
    ]
    trial.datetime_start, trial.datetime_complete = (
        datetime.datetime.fromtimestamp(end(times, default=experiment["created_at"]))
        for end in (min, max)
    )
    return trial
