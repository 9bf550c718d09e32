"""Applies the reports of one running job to its trial and to its attempt's record."""

import functools
import json
import math
import time
from collections.abc import Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Checkpoint, Job, Report, Suggestions, Update, WorkerResources
from rungway.common.usage import sum_usage
from rungway.search.seeds import derive_seed
from rungway.service.engine.usage_meter import UsageMeter
from rungway.service.store.rows import AttemptRow, TrialRow, WorkerRow
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.wire import Metrics, Usage, to_value


def notes_in(update: Update) -> dict[str, Any]:
    """Collect the notes of an update's reports and its ending."""
    carriers: list[Mapping[str, Any]] = [*update["reports"], update.get("ending", {})]
    return {name: value for each in carriers for name, value in each.get("notes", {}).items()}


def suggestions_in(update: Update) -> Suggestions | None:
    """Return the latest that an update says about an objective's parameters."""
    carriers: list[Mapping[str, Any]] = [update.get("ending", {}), *reversed(update["reports"])]
    return next((each["suggested"] for each in carriers if "suggested" in each), None)


def merge_notes(stored: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """Add new notes to the stored ones, and drop the oldest if they no longer fit."""
    merged = {name: value for name, value in stored.items() if name not in notes} | dict(notes)
    while len(json.dumps(merged)) > size_limits.NOTES_BYTES:
        del merged[next(iter(merged))]
    return merged


class OpenAttempt:
    """An attempt whose job is running, with the row of its trial."""

    def __init__(
        self, writer: StoreWriter, spec: Spec, trial: TrialRow, row: AttemptRow, worker: WorkerRow
    ) -> None:
        self.trial = trial
        self.row = row
        self.ranks = worker.ranks
        self.age = row.seconds  # in ticks of the engine, which stand still when the service does
        self.meter = UsageMeter(worker, row.usage)
        self._writer = writer
        self._spec = spec
        self._goals = spec.goals
        self._was_stripped = trial.is_stripped

    @classmethod
    def open(
        cls,
        writer: StoreWriter,
        spec: Spec,
        trial: TrialRow,
        worker: WorkerRow,
        in_place: bool,
        is_new: bool,
    ) -> "OpenAttempt":
        """Begin a trial's next attempt. `in_place` means that the worker has it in memory."""
        trial.attempts += 1
        trial.state, trial.reason = "running", None
        if trial.is_stripped and not in_place:
            cause = "limits.checkpoint_bytes dropped its state"
            cause = cause if spec.limits.checkpoint_bytes else "its checkpoint was freed"
            cause = "its checkpoint is damaged" if trial.checkpoint else cause
            trial.reason = f"it trains again from step 1: {cause}"
            writer.add_output(trial, f"[{trial.reason}]\n")
        if is_new:
            trial.version = worker.version if trial.parent is None else trial.version
        (writer.add if is_new else writer.save)(trial)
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
            version=worker.version,
            max_steps=worker.max_steps,
        )
        writer.add(row)
        return cls(writer, spec, trial, row, worker)

    def job(
        self, stop_step: int, lease_seconds: float, ancestor: int, shape: WorkerResources
    ) -> Job:
        """Describe the job. A clone gets its first `ancestor`'s seed, to repeat its set-up."""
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
        if job["checkpoint"] and trial.checkpoint_size:
            job["checkpoint_size"] = trial.checkpoint_size
        if spec.extended_from or self.has_other_code:
            job["is_revised"] = True
        if stop_step <= trial.step < spec.max_steps and trial.saved_step == trial.step:
            latest = self._writer.result(trial.experiment, trial.number, trial.step)
            job["is_reached"] = spec.metric in latest
        return job

    @property
    def has_other_code(self) -> bool:
        """Whether other code made what the trial has so far. This ends with the first report."""
        return self.trial.version != self.row.version

    def _take_over(self) -> None:
        """Drop the results that this attempt trains again, so that none outlives its weights."""
        trial, step = self.trial, max(self.row.start_step, self.trial.start_step)
        trial.version = self.row.version
        if not trial.is_resumable:
            trial.checkpoint, trial.checkpoint_step, trial.checkpoint_size = None, None, 0
        if trial.step <= step:
            return
        trial.metrics = self._writer.drop_results_after(trial, step)
        trial.step = trial.rank_step = self.row.known_step = step
        trial.best_step, trial.best_score = self._writer.best_result(trial)
        if (trial.best_checkpoint_step or 0) > step:
            trial.best_checkpoint, trial.best_checkpoint_step = None, None
            trial.best_checkpoint_size = 0

    def store(self, update: Update) -> set[str]:
        """Store an update's reports and output. Returns the checkpoints that they made obsolete."""
        held = self.trial.checkpoints
        if update["reports"] and self.has_other_code:
            self._take_over()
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
                self._merge_into_latest(step, metrics)
            if "checkpoint" in report:
                held.add(report["checkpoint"]["name"])
                self._adopt_checkpoint(report, report["checkpoint"])
        self._flush(added)
        if notes := notes_in(update):
            self.trial.notes = merge_notes((self.trial.notes or {}), notes)
        if "usage" in update:
            self.meter.record(update["usage"])
        if update["output"]:
            self._writer.add_output(
                self.trial, storable(update["output"][-size_limits.OUTPUT_BYTES :])
            )
        return held - self.trial.checkpoints

    def add_last_output(self, text: str) -> None:
        """Store the end of a dead worker's output, less the part that it had already sent."""
        sent = self._writer.last_output(self.trial, len(text.encode())).rstrip()
        known = next(size for size in range(len(text), -1, -1) if sent.endswith(text[:size]))
        if unsent := text[known:].lstrip("\n"):
            self._writer.add_output(self.trial, f"{unsent}\n")

    @functools.cached_property
    def _inherited_usage(self) -> Usage:
        """The usage up to the step at which this attempt began, including a parent's."""
        trial, step = self.trial, self.row.start_step
        owner = (
            trial.parent if trial.parent is not None and step == trial.start_step else trial.number
        )
        stored = self._writer.result(trial.experiment, owner, step) if step else {}
        return {name: float(stored[name]) for name in self._spec.accounted if name in stored}

    def _accounted(self, reading: Usage) -> Metrics:
        """Turn a usage reading into metrics, which are totals since the trial's first step."""
        own = self.meter.priced(reading)
        total = sum_usage(self._inherited_usage, own)
        return {name: to_value(total[name]) for name in self._spec.accounted if name in own}

    def _flush(self, added: list[tuple[int, Metrics, float | None]]) -> None:
        if added:
            self._writer.add_results(self.trial, added)
            added.clear()

    def _advance(self, step: int, metrics: Metrics) -> float | None:
        """Move the trial to a step, and return the score to store with that step."""
        trial = self.trial
        trial.step = trial.rank_step = step
        trial.metrics = trial.metrics | metrics
        score = self._goals.score(self._spec.metric, trial.metrics)
        trial.score = score if self._goals.is_eligible(trial.metrics) else None
        if self._spec.metric not in metrics or trial.score is None:
            return None
        if trial.best_score is None or score < trial.best_score:
            trial.best_step, trial.best_score = step, score
        return score

    def _adds_to_latest(self, metrics: Metrics) -> bool:
        is_own_step = self.trial.step > self.row.known_step
        return bool(metrics) if is_own_step else not metrics.keys() <= self.trial.metrics.keys()

    def _merge_into_latest(self, step: int, metrics: Metrics) -> None:
        """Add metrics to the latest step. Those that an earlier attempt stored there stay."""
        stored = self._writer.take_result(self.trial, step)
        merged = stored | metrics if step > self.row.known_step else metrics | stored
        self._writer.add_results(self.trial, [(step, merged, self._advance(step, merged))])
        self.trial.best_step, self.trial.best_score = self._writer.best_result(self.trial)

    def _adopt_checkpoint(self, report: Report, saved: Checkpoint) -> None:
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
        """The number of steps that were trained again because the trial had saved nothing."""
        is_repeat = self.row.start_step == 0 and not self._was_stripped
        return min(self.row.end_step, self.row.known_step) if is_repeat else 0

    def save(self) -> None:
        self.row.seconds, self.row.usage = self._elapsed(), self.meter.usage
        self._writer.save(self.row)
        self._writer.save(self.trial)

    def close(self, outcome: str, own_seconds: float = math.inf) -> None:
        """Record the attempt's end. The caller then sets the trial's state, and saves the trial."""
        self.row.outcome = outcome
        if outcome == "lost":
            self.row.seconds = max(self.row.seconds, self.age)
        else:
            # In a batch or a pack, a job's own time is only a part of the time that it was held.
            self.row.held_seconds = self._elapsed()
            self.row.seconds = max(0, min(self.row.held_seconds, own_seconds))
            self.trial.seconds += self.row.seconds
        if own_seconds < math.inf:
            self.meter.set_seconds(self.row.seconds)
        self.row.usage = self.meter.usage
        self.trial.usage = sum_usage(self.trial.usage, self.row.usage)
        self._writer.save(self.row)

    def _elapsed(self) -> float:
        # The wall clock is finer than the ticks, but it runs on through downtime and sleep.
        return min(max(time.time() - self.row.started_at, self.age), self.age + 1)
