"""Copies what is stored to the trackers. It only reads the database, so no trial waits for it."""

import contextlib
import json
import logging
import pkgutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rungway import wire
from rungway.common import size_limits
from rungway.common.storage import Storage, mirror_key
from rungway.service.errors import NotFound
from rungway.service.store.views import Views
from rungway.service.trackers.base import Tracker

_log = logging.getLogger(__name__)

_TRACKERS = {
    "tensorboard": "tensorboard_files:TensorBoardTracker",
    "mlflow": "mlflow_runs:MlflowTracker",
    "wandb": "wandb_runs:WandbTracker",
}
_ROUND_SECONDS = 2
_RETRY_SECONDS = 30
_CLOSING_SECONDS = 60
PROBLEM = "the tracker {name} is behind, and will be tried again: "

Warn = Callable[[str, str, str | None], None]
"""Sets or clears an experiment's warning. It takes the id, the warning's start and its cause."""


class Mirror:
    """Brings one tracker up to date with the experiments that name it."""

    def __init__(self, name: str, views: Views, storage: Storage, home: Path, warn: Warn) -> None:
        self._name, self._views, self._storage, self._home = name, views, storage, home
        self._warn = warn
        self._tracker: Tracker | None = None
        self._mirrored: dict[str, object] = {}  # each experiment's progress, when it was last sent
        self._retry_at: dict[str, float] = {}

    def catch_up(self, ids: list[str], is_last: bool = False) -> None:
        """Send what is new in these experiments. One that fails gets a warning, and waits."""
        start = PROBLEM.format(name=self._name)
        for id in ids:
            if time.monotonic() < self._retry_at.get(id, 0) and not is_last:
                continue
            try:
                with contextlib.suppress(NotFound):
                    experiment = self._views.experiment(id)
                    self._send(experiment)
                    if any(warning.startswith(start) for warning in experiment["warnings"]):
                        self._warn(id, start, None)
            except Exception as error:
                self._retry_at[id] = time.monotonic() + _RETRY_SECONDS
                _log.warning("%s%r", start, error)
                # A client's own message may hold an address with its password.
                cause = f"{type(error).__name__}; the service's log has the details"
                if isinstance(error, ModuleNotFoundError):
                    cause = f"install Rungway's `{self._name}` extra where the service runs"
                self._warn(id, start, cause)

    def _send(self, experiment: wire.Experiment) -> None:
        id, progress = experiment["id"], [experiment[key] for key in ("state", "steps", "counts")]
        if self._mirrored.get(id) == progress:
            return
        key = mirror_key(id, self._name)
        sent = json.loads(self._storage.read(key)) if self._storage.exists(key) else {}
        before, cursor = dict(sent), "0"
        try:
            while cursor:
                page = self._views.trials(id, size_limits.PAGE_ITEMS, int(cursor))
                for trial in page["items"]:
                    self._send_trial(experiment, trial, sent)
                cursor = page["next"] or ""
        finally:
            if sent != before:
                self._storage.write(key, json.dumps(sent).encode())
        self._mirrored[id] = progress

    def _send_trial(
        self, experiment: wire.Experiment, trial: wire.TrialSummary, sent: dict[str, list[int]]
    ) -> None:
        """Send a trial's new steps. `sent` has each trial's last step, and whether it had ended."""
        has_ended, name = trial["state"] not in wire.UNFINISHED, str(trial["number"])
        last = trial["step"] - (trial["state"] == "running")  # More may be reported for that step.
        step, had_ended = sent.get(name, (0, False))
        while step < last or has_ended != had_ended:
            page = self._views.metrics(trial["id"], size_limits.PAGE_ITEMS, step + 1)
            steps = [report for report in page["items"] if report["step"] <= last]
            is_all = page["next"] is None or int(page["next"]) > last
            step, had_ended = max(step, last) if is_all else steps[-1]["step"], has_ended and is_all
            if self._tracker is None:
                kind = pkgutil.resolve_name(f"rungway.service.trackers.{_TRACKERS[self._name]}")
                self._tracker = kind(self._home)
            self._tracker.send(experiment, trial, steps, had_ended)
            sent[name] = [step, had_ended]

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()


class Mirrors:
    """Runs each tracker's mirror in a thread of its own, so that one cannot hold another up."""

    def __init__(self, views: Views, storage: Storage, home: Path, warn: Warn) -> None:
        self._closing = threading.Event()
        self._views = views
        self._threads = [
            threading.Thread(
                target=self._run, args=(name, Mirror(name, views, storage, home, warn)), daemon=True
            )
            for name in _TRACKERS
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, name: str, mirror: Mirror) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_ROUND_SECONDS)
            try:
                mirror.catch_up(self._views.tracked_by(name), is_last)
            except Exception as error:  # The database is away, and is asked again next round.
                _log.info("could not mirror to %s: %r", name, error)
        mirror.close()

    def close(self) -> None:
        """Send what is left. What takes too long is sent by the next service."""
        self._closing.set()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
