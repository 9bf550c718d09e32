"""What a change of the spec means for the trials so far: a longer training, or new code."""

import json
import time
from collections.abc import Iterator
from typing import Any

from rungway.common import size_limits
from rungway.search.events import CodeChanged, Extended, StoredEvent
from rungway.service.errors import Conflict
from rungway.service.store.rows import ExperimentRow, new_version
from rungway.service.store.writer import StoreWriter
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec

_BELOW_USE = "a limit was set below what was already used: "
_SCHEDULES = (
    "max_steps was raised from {before} to {after}. A learning-rate schedule that follows "
    "max_steps now spans {after} steps, so the rate of a trial that had decayed can rise again, "
    "and its values can worsen at first. {others}"
)
_OWN_SCHEDULES = "A schedule whose length is fixed in the code runs on past its end"
_RECIPE_SCHEDULES = "A constant rate stays as it is"


def _has_new_code(before: Spec, after: Spec) -> bool:
    return (before.code, before.trial) != (after.code, after.trial)


def require_unchanged(stored: Any, expected: Any, path: str = "") -> None:
    """Refuse a change whose sender had seen other values than the spec has now."""
    if isinstance(expected, dict) and isinstance(stored, dict):
        for key, inner in expected.items():
            require_unchanged(stored.get(key), inner, f"{path}.{key}")
    elif stored != expected:
        now = "not set" if stored is None else json.dumps(stored)[:100]
        raise Conflict(f"someone has changed {path[1:]} meanwhile: it is now {now}")


def check(writer: StoreWriter, row: ExperimentRow, before: Spec, after: Spec) -> None:
    """Raise SpecError if the change cannot be carried out."""
    if _has_new_code(before, after) and row.version >= size_limits.CODE_VERSIONS:
        raise SpecError(Fault("code", f"can have at most {size_limits.CODE_VERSIONS} versions"))
    if after.max_steps == before.max_steps:
        return
    fix = "raise it in the same change"
    needed = writer.totals(row.id)[1] + (after.max_steps - before.max_steps) * after.repeats
    if (after.limits.steps or needed) < needed:
        raise SpecError(Fault("limits.steps", f"must be {needed} or more to train longer; {fix}"))
    if limit := exhausted_limit(row, after):
        raise SpecError(Fault(limit, f"is used up, so no trial could train longer; {fix}"))


def exhausted_limit(row: ExperimentRow, spec: Spec) -> str | None:
    """Name the limit on time or cost that is so nearly spent that no job would start."""
    for name, used in (("time", row.seconds), ("cost", (row.usage or {}).get("cost", 0))):
        limit = getattr(spec.limits, name)
        if limit and row.state == "finished" and used >= 0.9 * limit:
            return f"limits.{name}"
    return None


def is_of_limits(warning: str) -> bool:
    """Return whether a warning is about the limits of an earlier change."""
    return warning.startswith(_BELOW_USE)


def warnings(writer: StoreWriter, row: ExperimentRow, before: Spec, after: Spec) -> Iterator[str]:
    """Yield what the user may not expect of the change."""
    trials, steps = writer.totals(row.id)
    used = {"trials": trials, "steps": steps, "time": row.seconds}
    for name, amount in (used | {"cost": (row.usage or {}).get("cost", 0)}).items():
        limit = getattr(after.limits, name)
        if limit and limit < amount and limit != getattr(before.limits, name):
            yield f"{_BELOW_USE}limits.{name} is {limit:g}, of {amount:g}. Limits are totals"
    if after.max_steps != before.max_steps:
        others = _RECIPE_SCHEDULES if after.trial.recipe else _OWN_SCHEDULES
        yield _SCHEDULES.format(before=before.max_steps, after=after.max_steps, others=others)


def apply(
    writer: StoreWriter, row: ExperimentRow, before: Spec, after: Spec, commit: str | None
) -> list[StoredEvent]:
    """Bring the stored rows in line with the change, and return its events."""
    events: list[StoredEvent] = []
    if after.max_steps != before.max_steps:
        events.append(_extend(writer, row.id, before.max_steps, after.max_steps))
    if _has_new_code(before, after):
        # The row's own spec has been replaced already.
        known = row.versions or [new_version(1, before.as_json(), None, row.created_at)]
        row.versions = [*known, new_version(len(known) + 1, row.spec, commit, time.time())]
        events.append(CodeChanged(row.version))
    return events


def _extend(writer: StoreWriter, id: str, length: int, max_steps: int) -> Extended:
    """Let the trials that trained to the old length wait there."""
    donors = {each.trial for each in writer.donors(id) if each.step == length}
    is_saved = writer.fully_trained(id, length)
    writer.reopen_completed(id, length, max_steps)
    unsaved = [trial for trial in is_saved if not (is_saved[trial] or trial in donors)]
    return Extended(max_steps, list(is_saved), unsaved)
