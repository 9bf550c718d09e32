"""One worker's hold on one trial, and what its reports do to the trial."""

import functools
import json
import math
import re
import time
from collections.abc import Container, Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Checkpoint, Job, Match, Report, Update, WorkerResources
from rungway.common.storage import checkpoint_prefix
from rungway.common.usage import combined
from rungway.search.seeds import derive_seed
from rungway.service.engine.billing import Bill, check_reading
from rungway.service.errors import Invalid
from rungway.service.store.rows import AttemptRow, TrialRow, WorkerRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.spec.resources import Resources
from rungway.wire import Metrics, Usage, to_value


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and UTF-8 has no lone surrogates."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")


def shape_of(resources: Resources) -> WorkerResources:
    shape = WorkerResources(cpus=resources.cpus, gpus=resources.gpus)
    return shape | {"accelerator": resources.accelerator} if resources.accelerator else shape


def _check_match(match: Match, opponents: Container[tuple[int, int]]) -> None:
    if (match["opponent"], match["opponent_step"]) not in opponents:
        raise Invalid(f"trial {match['opponent']} is not among this job's opponents")
    if not all(0 <= match[key] <= size_limits.GAMES for key in ("wins", "draws", "losses")):
        raise Invalid(f"a match has 0 to {size_limits.GAMES:,} wins, draws and losses")


def _is_named(checkpoint: str, prefix: str) -> bool:
    return checkpoint.startswith(prefix) and bool(
        re.fullmatch("step[0-9]+", checkpoint[len(prefix) :])
    )


def _notes_in(update: Update) -> dict[str, Any]:
    carriers: list[Mapping[str, Any]] = [*update["reports"], update.get("ending", {})]
    return {name: value for each in carriers for name, value in each.get("notes", {}).items()}


def _check_notes(notes: Mapping[str, Any]) -> None:
    try:
        size = len(json.dumps(notes, allow_nan=False))
    except ValueError:
        raise Invalid("a note holds a number that is not finite") from None
    if size > size_limits.NOTES_BYTES:
        raise Invalid(
            f"a trial's notes may take up to {size_limits.NOTES_BYTES // size_limits.KIB} KiB"
        )


def _newest(stored: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """Both together. A trial that starts afresh may note other names, so the oldest make room."""
    merged = {name: value for name, value in stored.items() if name not in notes} | dict(notes)
    while len(json.dumps(merged)) > size_limits.NOTES_BYTES:
        del merged[next(iter(merged))]
    return merged


class Attempt:
    def __init__(
        self, ledger: StoreWriter, spec: Spec, trial: TrialRow, row: AttemptRow, worker: WorkerRow
    ) -> None:
        self.trial = trial
        self.row = row
        self.age = row.seconds  # in ticks of the engine, which stand still when the service does
        self.bill = Bill(worker, row.usage)
        self._ledger = ledger
        self._spec = spec
        self._goals = spec.goals
        self._was_stripped = trial.is_stripped

    @classmethod
    def open(
        cls,
        ledger: StoreWriter,
        spec: Spec,
        trial: TrialRow,
        worker: WorkerRow,
        in_place: bool,
        is_new: bool,
    ) -> "Attempt":
        trial.attempts += 1
        trial.state, trial.reason = "running", None
        if trial.is_stripped and not in_place:
            trial.reason = "it trains again from step 1: limits.checkpoint_bytes dropped its state"
            ledger.add_output(trial, f"[{trial.reason}]\n")
        (ledger.add if is_new else ledger.save)(trial)
        start = trial.step if in_place else trial.saved_step
        row = AttemptRow(
            experiment=trial.experiment,
            trial=trial.number,
            number=trial.attempts,
            worker=worker.id,
            known_step=trial.step,
            start_step=start,
            end_step=start,
            started_at=time.time(),
        )
        ledger.add(row)
        return cls(ledger, spec, trial, row, worker)

    def job(
        self, stop_step: int, lease_seconds: float, ancestor: int, shape: WorkerResources
    ) -> Job:
        """A clone runs under its first `ancestor`'s seed, so that its set-up repeats exactly."""
        trial, spec = self.trial, self._spec
        job = Job(
            trial=trial.number,
            attempt=self.row.number,
            params=trial.params,
            seed=derive_seed(spec.seed, "trial", ancestor),
            data_seed=derive_seed(spec.seed, "data"),
            checkpoint=trial.checkpoint if trial.is_resumable else None,
            start_step=trial.saved_step,
            stop_step=stop_step,
            best_value=None
            if trial.best_score is None
            else self._goals.sign(spec.metric) * trial.best_score,
            lease_seconds=lease_seconds,
            resources=shape,
            inherited=trial.parent is not None and trial.checkpoint_step == trial.start_step,
            losses=trial.losses,
        )
        if stop_step <= trial.step < spec.max_steps and trial.saved_step == trial.step:
            latest = self._ledger.result(trial.experiment, trial.number, trial.step)
            job["is_reached"] = spec.metric in latest
        return job

    def check(self, update: Update, opponents: Container[tuple[int, int]]) -> None:
        """Refuse what no correct worker sends, before any of it is stored."""
        prefix = checkpoint_prefix(self.trial.number, self.row.number)
        names = self.trial.metrics.keys() - {*self._spec.accounted, *self._spec.derived}
        check_reading(update.get("usage", {}))
        for report in update["reports"]:
            check_reading(report.get("usage", {}))
            names.update(report["metrics"])
            if not 1 <= report["step"] <= self._spec.max_steps:
                raise Invalid(f"step {report['step']} is outside 1 to {self._spec.max_steps}")
            for match in report.get("matches", ()):
                _check_match(match, opponents)
            saved = report.get("checkpoint")
            if saved and not (_is_named(saved["name"], prefix) and 0 <= saved["size"] < 2**53):
                raise Invalid(f"the checkpoint {saved['name']!r} is not this attempt's")
        if notes := _notes_in(update):
            _check_notes(notes)
        if len(names) > size_limits.METRICS_PER_TRIAL:
            raise Invalid(f"a trial may report up to {size_limits.METRICS_PER_TRIAL} metrics")
        if any(
            len(name) > size_limits.METRIC_NAME_LENGTH or not name.isprintable() for name in names
        ):
            raise Invalid(
                f"a metric's name is up to {size_limits.METRIC_NAME_LENGTH} printable characters"
            )

    def store(self, update: Update) -> set[str]:
        """Store an update's reports and output. Returns the checkpoints that they made obsolete."""
        held = self.trial.checkpoints
        added: list[tuple[int, Metrics, float | None]] = []
        for report in update["reports"]:
            step = report["step"]
            if step <= self.trial.start_step:
                continue  # That step is its parent's.
            metrics = {name: to_value(float(value)) for name, value in report["metrics"].items()}
            if "usage" in report and (metrics or step > self.trial.step):
                accounted = self._accounted(report["usage"])
                metrics |= {name: value for name, value in accounted.items() if name not in metrics}
            self.row.end_step = max(self.row.end_step, step)
            if step > self.trial.step:
                added.append((step, metrics, self._advance(step, metrics)))
            elif step == self.trial.step and self._adds_to_latest(metrics):
                self._flush(added)
                self._amend(step, metrics)
            if "checkpoint" in report:
                held.add(report["checkpoint"]["name"])
                self._adopt(report, report["checkpoint"])
        self._flush(added)
        if notes := _notes_in(update):
            self.trial.notes = _newest((self.trial.notes or {}), notes)
        if "usage" in update:
            self.bill.read(update["usage"])
        if update["output"]:
            self._ledger.add_output(
                self.trial, storable(update["output"][-size_limits.OUTPUT_BYTES :])
            )
        return held - self.trial.checkpoints

    def add_last_words(self, text: str) -> None:
        """Store the end of a dead worker's output, less the part that it had already sent."""
        sent = self._ledger.last_output(self.trial, len(text.encode())).rstrip()
        known = next(size for size in range(len(text), -1, -1) if sent.endswith(text[:size]))
        if unsent := text[known:].lstrip("\n"):
            self._ledger.add_output(self.trial, f"{unsent}\n")

    @functools.cached_property
    def _inherited_usage(self) -> Usage:
        """What it took to reach the step that this attempt began at, a parent's part included."""
        trial, step = self.trial, self.row.start_step
        owner = (
            trial.parent if trial.parent is not None and step == trial.start_step else trial.number
        )
        stored = self._ledger.result(trial.experiment, owner, step) if step else {}
        return {name: float(stored[name]) for name in self._spec.accounted if name in stored}

    def _accounted(self, reading: Usage) -> Metrics:
        own = self.bill.priced(reading)
        total = combined(self._inherited_usage, own)
        return {name: to_value(total[name]) for name in self._spec.accounted if name in own}

    def _flush(self, added: list[tuple[int, Metrics, float | None]]) -> None:
        if added:
            self._ledger.add_results(self.trial, added)
            added.clear()

    def _advance(self, step: int, metrics: Metrics) -> float | None:
        trial = self.trial
        trial.step = trial.rank_step = step
        trial.metrics = trial.metrics | metrics
        score = self._goals.score(self._spec.metric, trial.metrics)
        trial.score = score if self._goals.admits(trial.metrics) else None
        if self._spec.metric not in metrics or trial.score is None:
            return None
        if trial.best_score is None or score < trial.best_score:
            trial.best_step, trial.best_score = step, score
        return score

    def _adds_to_latest(self, metrics: Metrics) -> bool:
        is_own_step = self.trial.step > self.row.known_step
        return bool(metrics) if is_own_step else not metrics.keys() <= self.trial.metrics.keys()

    def _amend(self, step: int, metrics: Metrics) -> None:
        """More for the latest step. What an earlier attempt stored there stands."""
        stored = self._ledger.take_result(self.trial, step)
        merged = stored | metrics if step > self.row.known_step else metrics | stored
        self._ledger.add_results(self.trial, [(step, merged, self._advance(step, merged))])
        self.trial.best_step, self.trial.best_score = self._ledger.best_result(self.trial)

    def _adopt(self, report: Report, saved: Checkpoint) -> None:
        trial, step = self.trial, report["step"]
        trial.checkpoint, trial.checkpoint_size = saved["name"], saved["size"]
        trial.checkpoint_step = step
        trial.is_resumable, trial.is_stripped = saved.get("is_resumable", True), False
        trial.losses = 0 if trial.is_resumable else trial.losses
        if self._spec.keep_best and step == trial.best_step and step > self.row.known_step:
            trial.best_checkpoint, trial.best_checkpoint_size = saved["name"], saved["size"]
            trial.best_checkpoint_step = step

    @property
    def has_diverged(self) -> bool:
        return bool(self._goals.diverged(self.trial.metrics))

    @property
    def repeated_steps(self) -> int:
        """Steps trained again because the trial had saved nothing."""
        is_repeat = self.row.start_step == 0 and not self._was_stripped
        return min(self.row.end_step, self.row.known_step) if is_repeat else 0

    def save(self) -> None:
        self.row.seconds, self.row.usage = self._elapsed(), self.bill.usage
        self._ledger.save(self.row)
        self._ledger.save(self.trial)

    def close(self, outcome: str, own_seconds: float = math.inf) -> None:
        """End the hold. The caller goes on to decide the trial's state, and saves the trial."""
        self.row.outcome = outcome
        if outcome == "lost":
            self.row.seconds = max(self.row.seconds, self.age)
        else:
            # In a batch or a pack, a job's own time is only a part of the time that it was held.
            self.row.held_seconds = self._elapsed()
            self.row.seconds = max(0, min(self.row.held_seconds, own_seconds))
            self.trial.seconds += self.row.seconds
        if own_seconds < math.inf:
            self.bill.settle(self.row.seconds)
        self.row.usage = self.bill.usage
        self.trial.usage = combined(self.trial.usage, self.row.usage)
        self._ledger.save(self.row)

    def _elapsed(self) -> float:
        # The wall clock is finer than the ticks, but it runs on through downtime and sleep.
        return min(max(time.time() - self.row.started_at, self.age), self.age + 1)
