"""Converts trials between an Optuna study and an experiment that stands for it."""

import datetime
import json
import math
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from rungway import wire
from rungway.client import Client
from rungway.common import size_limits
from rungway.common.adapted import NOT_FINITE, OPTUNA_NOTE, OPTUNA_STEP, VIOLATION, violation
from rungway.common.distributions import as_json, distribution_of, from_json, suggestions_of

_STATES = {TrialState.COMPLETE: "completed", TrialState.PRUNED: "stopped"}
_REASONS = {"PRUNED": "Optuna pruned it", "FAIL": "it failed under Optuna"}


def value_names(study: optuna.Study) -> list[str]:
    count = len(study.directions)
    return [f"value_{index}" for index in range(count)] if count > 1 else ["value"]


def goals_of(study: optuna.Study, is_constrained: bool) -> dict[str, Any]:
    """Return the keys of a spec that rank trials as the study does."""
    modes = [direction.name[:3].lower() for direction in study.directions]
    several = {"objectives": dict(zip(value_names(study), modes, strict=True))}
    goals: dict[str, Any] = several if modes[1:] else {"metric": "value", "mode": modes[0]}
    return goals | ({"constraints": {VIOLATION: {"max": 0}}} if is_constrained else {})


def upload(client: Client, id: str, study: optuna.Study, first: int) -> None:
    """Send the study's trials from a number on, in requests that stay within the size limit."""
    batch: list[dict[str, Any]] = []
    size, names = 0, value_names(study)
    for trial in study.get_trials(deepcopy=False)[first:]:
        batch.append(_past_trial(trial, names))
        size += len(json.dumps(batch[-1]))
        if size > size_limits.MIB or len(batch) == size_limits.PAGE_ITEMS:
            client.import_trials(id, batch)
            batch, size = [], 0
    if batch:
        client.import_trials(id, batch)


def _past_trial(trial: FrozenTrial, names: Sequence[str]) -> dict[str, Any]:
    reports = sorted(trial.intermediate_values.items())
    steps = [{names[0]: wire.to_value(value), OPTUNA_STEP: step} for step, value in reports]
    notes = {key: _plain(value) for key, value in trial.user_attrs.items()}
    if trial.state == TrialState.COMPLETE:
        steps.append(dict(zip(names, map(wire.to_value, trial.values), strict=True)))
        found = list(trial.constraints.values())
        steps[-1] |= {VIOLATION: wire.to_value(violation(found))} if found else {}
    if len(json.dumps(notes)) > size_limits.NOTES_BYTES:
        notes = {"rungway:import": "its user attributes are too large to import"}
    reason = _REASONS.get(trial.state.name, "it was unfinished in Optuna's study")
    return {
        **suggestions_of(trial.params, trial.distributions),
        "number": trial.number,
        "state": _STATES.get(trial.state, "failed"),
        "reason": None if trial.state == TrialState.COMPLETE else reason,
        "steps": steps,
        "notes": notes,
    }


def _plain(value: object) -> Any:
    try:
        return as_json(value)
    except TypeError:
        return repr(value)


def frozen_trial(record: wire.Record, names: Sequence[str]) -> FrozenTrial:
    """Convert the record of a trial that has ended."""
    steps = [each["metrics"] for each in record["history"]]
    reports = (
        (s[OPTUNA_STEP], s.get(NOT_FINITE) or s[names[0]]) for s in steps if OPTUNA_STEP in s
    )
    curve = {int(step): float(value) for step, value in reports}
    has_returned = bool(steps) and OPTUNA_STEP not in steps[-1] and names[0] in steps[-1]
    values = [float(steps[-1][name]) for name in names] if has_returned else None
    if record["state"] == "failed" or any(map(math.isnan, values or ())):
        state, values = TrialState.FAIL, None
    elif values:
        state = TrialState.COMPLETE
    else:
        last = [value for value in list(curve.values())[-1:] if not math.isnan(value)]
        state, values = TrialState.PRUNED, last or None
    notes, space = dict(record["notes"]), record.get("space", {})
    own = notes.pop(OPTUNA_NOTE, {})
    with warnings.catch_warnings(action="ignore"):  # The objective has been warned of its choices.
        distributions = {name: distribution_of(entry) for name, entry in space.items()}
    params = {name: from_json(record["params"][name]) for name in space}
    for name, within in distributions.items():  # Optuna checks even a value that was enqueued.
        if not within._contains(within.to_internal_repr(value := params[name])):
            bounds = [space[name]["low"], space[name]["high"], value]
            distributions[name] = optuna.distributions.FloatDistribution(min(bounds), max(bounds))
    trial = optuna.trial.create_trial(
        state=state,
        values=values,
        params=params,
        distributions=distributions,
        user_attrs=notes,
        intermediate_values=curve,
    )
    trial.system_attrs.update(own.get("system", {}))
    if "constraints" in own:
        trial.system_attrs["constraints"] = list(map(from_json, own["constraints"]))
    if attempts := record["attempts"]:
        times = attempts[0]["started_at"], attempts[-1]["started_at"] + attempts[-1]["seconds"]
        trial.datetime_start, trial.datetime_complete = map(datetime.datetime.fromtimestamp, times)
    return trial
