"""An Optuna study in SQLite, which optuna-dashboard opens."""

import datetime
import json
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy as sa
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from rungway import wire
from rungway.client import Client
from rungway.spec.experiment import load_spec
from rungway.spec.space import ChoiceParameter, IntParameter, Parameter, own_value

# A trial that stopped short is pruned, so that Optuna's best is among the fully trained.
_STATES = {"completed": TrialState.COMPLETE, "failed": TrialState.FAIL, "diverged": TrialState.FAIL}


def write(client: Client, experiment: wire.Experiment, path: Path) -> None:
    spec, records = (
        load_spec(experiment["spec"]),
        list(client.records(experiment["id"], history=True)),
    )
    used: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record["params"].items():
            used.setdefault(name, []).append(value)
    space = {name: _distribution(spec.parameters.get(name), seen) for name, seen in used.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.RDBStorage(
        sa.URL.create("sqlite", database=str(path)).render_as_string()
    )
    # Optuna commits each trial, and the file is a draft until it is whole.
    sa.event.listen(storage.engine, "checkout", lambda to, *_: to.execute("pragma synchronous=0"))
    study = optuna.create_study(
        storage=storage,
        study_name=f"{spec.name} ({experiment['id']})",
        direction="minimize" if spec.mode == "min" else "maximize",
    )
    study.set_user_attr("spec", experiment["spec"])
    study.add_trials(_trial(record, spec.metric, space, experiment) for record in records)
    storage.engine.dispose()


def _distribution(parameter: Parameter | None, seen: list[Any]) -> BaseDistribution:
    """The space may have been replaced since some trials were drawn, and they have to fit too."""
    is_numeric = all(type(value) in (int, float) for value in seen)
    if isinstance(parameter, ChoiceParameter) or not is_numeric:
        listed = parameter.values if isinstance(parameter, ChoiceParameter) else []
        distinct = {json.dumps(value): _label(value) for value in [*listed, *seen]}
        return CategoricalDistribution(list(distinct.values()))
    if parameter is None:
        return FloatDistribution(min(seen), max(seen))
    if not all(_holds(parameter, value) for value in seen):
        low, high = min(parameter.low, *seen), max(parameter.high, *seen)
        return FloatDistribution(low, high, log=parameter.log and low > 0)
    if isinstance(parameter, IntParameter):
        last = parameter.at(parameter.size - 1)
        return IntDistribution(parameter.low, last, log=parameter.log, step=parameter.step)
    return FloatDistribution(parameter.low, parameter.high, log=parameter.log)


def _holds(parameter: Parameter, value: object) -> bool:
    try:
        own_value(parameter, value)
    except ValueError:
        return False
    return True


def _label(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _trial(
    record: wire.Record,
    metric: str,
    space: dict[str, BaseDistribution],
    experiment: wire.Experiment,
) -> FrozenTrial:
    curve = {
        r["step"]: float(r["metrics"][metric]) for r in record["history"] if metric in r["metrics"]
    }
    state = _STATES.get(record["state"], TrialState.PRUNED)
    if record["value"] is None and state == TrialState.COMPLETE:
        state = TrialState.FAIL
    has_value = record["value"] is not None and state != TrialState.FAIL
    notes = ("id", "state", "step", "origin", "parent", "reason")
    trial = optuna.trial.create_trial(
        state=state,
        value=float(record["value"] or 0) if has_value else None,
        params={name: _label(value) for name, value in record["params"].items()},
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
