"""Running one of the doctor's experiments on given nodes, within a deadline, and deleting it."""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from rungway import wire
from rungway.common import size_limits
from rungway.common.doctor import failed
from rungway.service.engine.engine import Engine
from rungway.service.errors import Refusal
from rungway.service.health import HealthMonitor
from rungway.service.store.views import Views
from rungway.spec.experiment import parse_spec

PLACEMENT_SECONDS = 45
STEP_SECONDS = 90  # A worker gives up on one of its own checks sooner.

_POLL_SECONDS = 0.25
_COMMON = {
    "name": "doctor",
    "priority": -1_000_000,  # the lowest, so that it preempts no search
    "scheduler": "full",
    "sampler": "grid",
    "limits": {"trials": 1, "retries": 0},
}
_BUSY_FIX = "see who holds the nodes with `rungway cluster`, and pause them or try again later"


class Cancelled(Exception):
    pass


class Outcome(NamedTuple):
    """What an experiment's only trial left. `error` says why it did not complete."""

    notes: dict[str, Any]
    curve: list[wire.Metrics]
    error: str | None
    has_started: bool

    def failure(self, name: str, fix: str) -> wire.Check:
        return failed(name, self.error or "", fix if self.has_started else _BUSY_FIX)


class ExperimentRunner:
    def __init__(self, engine: Engine, views: Views, monitor: HealthMonitor, owner: str) -> None:
        self.cancelling = threading.Event()
        self._engine = engine
        self._views = views
        self._monitor = monitor
        self._owner = owner

    def sleep(self, seconds: float = _POLL_SECONDS) -> None:
        """Sleep, or raise `Cancelled` if a user or the service's end has cancelled the checks."""
        if self.cancelling.wait(seconds) or self._monitor.is_stopping:
            raise Cancelled

    def remove_leftovers(self) -> None:
        """Delete the experiments of an examination that an earlier service did not live to end."""
        for found in self._views.experiments(size_limits.PAGE_ITEMS, None, None, None)["items"]:
            spec = found["spec"]
            is_alike = all(spec.get(key) == _COMMON[key] for key in ("name", "priority"))
            if is_alike and "nodes" in spec["resources"] and "code" not in spec:
                self._remove(found["id"])

    def run(self, document: Mapping[str, Any]) -> Outcome:
        self.sleep(0)
        id = self._engine.create(parse_spec({**_COMMON, **document}), owner=self._owner)
        try:
            error, has_started = self._wait(id)
            records = self._views.records(id, 1, None, True)["items"]
        finally:
            self._remove(id)
        if not records:
            return Outcome({}, [], error or "its trial never began", has_started)
        (trial,) = records
        if trial["state"] in ("failed", "diverged"):
            error = trial["reason"] or error
        elif trial["state"] != "completed":
            error = error or f"its trial is {trial['state']}"
        curve = [step["metrics"] for step in trial["history"]]
        return Outcome(trial["notes"], curve, error, has_started)

    def _wait(self, id: str) -> tuple[str | None, bool]:
        """Wait for the end. Return what went wrong, and whether a worker had started."""
        deadline, steps, has_started = time.monotonic() + PLACEMENT_SECONDS, 0, False
        while (found := self._views.experiment(id))["state"] not in wire.ENDED:
            is_placed = any(worker.placed for worker in self._engine.workers.of_experiment(id))
            if found["steps"] > steps or (is_placed and not has_started):
                deadline, steps, has_started = time.monotonic() + STEP_SECONDS, found["steps"], True
            if time.monotonic() > deadline:
                reason = f": {found['reason']}" if found["reason"] else ""
                if has_started and is_placed:
                    return f"it hung, with no progress for {STEP_SECONDS} s{reason}", True
                return f"not checked, as the cluster was busy or had no room{reason}", False
            self.sleep()
        if found["state"] == "finished":
            return None, True
        return found["reason"] or f"its experiment was {found['state']}", True

    def _remove(self, id: str) -> None:
        with contextlib.suppress(Refusal):  # It has ended already.
            self._engine.command(id, "cancel")
        with contextlib.suppress(Refusal):
            self._engine.delete(id)
