"""Stores what workers report, and turns each attempt's end into a result or a retry."""

import math
from collections.abc import Callable
from typing import Literal

from rungway.common import size_limits
from rungway.common.protocol import Ending, Outcome, Update
from rungway.common.usage import sum_usage
from rungway.search.budget.retries import may_retry
from rungway.search.events import Played, Result, Terminated
from rungway.service.engine.attempt import OpenAttempt, suggestions_in
from rungway.service.engine.derived_metrics import DerivedMetrics
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.retention import Retention
from rungway.service.engine.search_runner import SearchRunner
from rungway.service.store.rows import ExperimentRow, TrialRow
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec

_MOST_WASTED_TRIALS = 3
_OLD_LENGTH = (
    "a trial ended at step {step}, which was max_steps before it was raised. If the code fixes its "
    "own length, use max_steps there, and send it with `rungway extend --code`"
)
_UNLOADABLE = (
    "version {version} of the code failed on an earlier checkpoint, so the trial starts again "
    "from step 1: {cause}"
)
_DAMAGED = (
    "a checkpoint was damaged: that of trial {trial} at step {step}, where {damage}. The trial "
    "trains again from "
)
_UNMEASURED = {
    "energy": "its worker could read no energy counter (RAPL, or NVML for a GPU)",
    "peak_gpu_memory": "that needs torch to use a GPU in the worker's own process",
}


class ResultRecorder:
    def __init__(
        self,
        writer: StoreWriter,
        row: ExperimentRow,
        spec: Spec,
        runner: SearchRunner,
        retention: Retention,
        queue: JobQueue,
    ) -> None:
        self._writer = writer
        self._row = row
        self._spec = spec
        self._runner = runner
        self._search = runner.search
        self._retention = retention
        self._queue = queue
        self._derived_metrics = DerivedMetrics(writer, spec, runner.search)
        self._wasted_trials = 0  # They trained to their end, and lacked a goal's metric.

    def store_update(self, attempt: OpenAttempt, update: Update) -> None:
        """Store a validated update, and end the attempt if its job is over."""
        for played in _matches_in(attempt, update):
            self._runner.record(played)
        for report in update["reports"]:
            self.warn(*report.get("warnings", ()))
            if "checkpoint" in report:
                self._retention.watch_the_disk(report["checkpoint"], self._search.opened)
        if suggested := suggestions_in(update):
            self._runner.record_suggestions(attempt.trial, suggested)
        self._retention.release(attempt.store(update))
        self._runner.diagnosis.watch(attempt.trial, self._search.underway[update["trial"]])
        if attempt.has_diverged:
            self.end(attempt, Ending(outcome="diverged"))
        elif "ending" in update:
            self.end(attempt, update["ending"])
        else:
            attempt.save()

    def fit_ahead(self, worker: str, update: Update) -> Callable[[], None] | None:
        """Return work that needs no lock, and after which storing this update needs no fit."""
        attempt = self._queue.attempt_for(worker, update)
        outcome = update["ending"]["outcome"] if "ending" in update else None
        if attempt is None or outcome not in ("reached", "completed"):
            return None
        step = max([attempt.trial.step, *(report["step"] for report in update["reports"])])
        step = self._search.underway[update["trial"]] if outcome == "reached" else step
        return self._search.derive_ahead(update["trial"], step, _matches_in(attempt, update))

    def end(self, attempt: OpenAttempt, ending: Ending) -> None:
        """Close an attempt. An interrupted trial is queued again, and any other gets its result."""
        trial, outcome, error = attempt.trial, ending["outcome"], ending.get("error", "")
        if outcome == "completed" and trial.step < self._spec.max_steps:
            outcome = self._judge_early_end(attempt)
        elif outcome == "failed" and attempt.has_other_code:
            outcome = self._judge_new_code(attempt, ending)
        if outcome in ("reached", "completed") and (missing := self._missing_goal(trial, outcome)):
            has_overrun = trial.step > self._search.underway[trial.number]
            if outcome == "completed" and (self._spec.metric in trial.metrics or has_overrun):
                self._count_wasted_trial(missing)
            outcome, error = "failed", missing
        self.warn(ending.get("warning", ""), *ending.get("warnings", ()))
        if outcome == "stopped":
            self.terminate(trial, storable(ending.get("reason") or "it pruned itself")[:500])
            return
        if ending.get("starts_over") and trial.parent is None:
            trial.is_resumable = False
        if "damage" in ending and trial.checkpoint:
            self._go_back(trial, storable(ending["damage"])[:300])
        self._close(attempt, outcome, ending.get("seconds", math.inf))
        if "data_seconds" in ending:
            waited = max(0, min(attempt.row.seconds, ending["data_seconds"]))
            trial.data_seconds = (trial.data_seconds or 0) + waited
            self._row.data_seconds += waited
            self._row.job_seconds += attempt.row.seconds
        if outcome == "interrupted":
            self._queue.enqueue(trial)
        else:
            self._record(
                trial,
                outcome,
                error,
                ending.get("step_seconds"),
                ending.get("reason"),
                is_too_large=outcome == "failed" and "out_of_memory" in ending,
            )

    def _go_back(self, trial: TrialRow, damage: str) -> None:
        """Have a trial whose checkpoint is damaged go on from its best one, or else from step 1."""
        step, best = trial.checkpoint_step or 0, trial.best_checkpoint_step or 0
        # Other code may have made the best one, and a population may still clone the latest.
        is_steady = self._row.version == 1 and not self._spec.is_population
        if is_steady and 0 < best < step:
            self._retention.release(trial.checkpoints - {trial.best_checkpoint})
            trial.checkpoint, trial.checkpoint_step = trial.best_checkpoint, best
            trial.checkpoint_size = trial.best_checkpoint_size
        else:
            trial.is_resumable, trial.is_stripped = False, True
        said = _DAMAGED.format(trial=trial.number, step=step, damage=damage)
        said += f"step {trial.saved_step + 1}"
        self._writer.add_output(trial, f"[{said}]\n")
        self.warn(said)

    def _judge_early_end(self, attempt: OpenAttempt) -> Outcome:
        """Let a trial wait if it ended only because its worker knew an earlier `max_steps`."""
        trial = attempt.trial
        if trial.step not in self._spec.extended_from:
            return "completed"
        if trial.step == (attempt.row.max_steps or self._spec.planned_steps):
            return "reached"
        self.warn(_OLD_LENGTH.format(step=trial.step))
        return "completed"

    def _judge_new_code(self, attempt: OpenAttempt, ending: Ending) -> Outcome:
        """Start a trial again if new code fails on its checkpoint, before any step.

        The checkpoint stays until that has trained a step, in case the new code is simply broken.
        """
        trial = attempt.trial
        if trial.checkpoint is None or ending.get("has_begun") or "out_of_memory" in ending:
            return "failed"
        if attempt.row.start_step == 0:
            trial.is_resumable |= self._writer.has_resumed(trial, attempt.row.version)
            return "failed"
        trial.is_resumable = False
        cause = ending.get("reason") or ending.get("error", "").strip().rpartition("\n")[2]
        said = _UNLOADABLE.format(version=attempt.row.version, cause=storable(cause)[:300])
        self._writer.add_output(trial, f"[{said}]\n")
        self.warn(said)
        return "interrupted"

    def terminate(self, trial: TrialRow, reason: str) -> None:
        """Stop a trial that is running or queued, for good."""
        if attempt := self._queue.running.get(trial.number):
            trial = attempt.trial
            self._close(attempt, "stopped")
        else:
            self._queue.pending.remove(trial.number)
        trial.state, trial.reason = "stopped", reason
        self._writer.save(trial)
        cost = (trial.usage or {}).get("cost", 0)
        self._runner.record(Terminated(trial.number, trial.step, reason, cost))

    def end_lost(self, attempt: OpenAttempt, cause: str, blame: bool) -> None:
        """Close an attempt whose worker is gone. With `blame`, that uses up one of its retries."""
        trial = attempt.trial
        self._close(attempt, "lost")
        trial.losses += blame
        cause = storable(cause)
        how, _, last_output = cause.partition("\n")
        if blame and last_output:
            attempt.add_last_output(last_output)
        if may_retry(trial.losses, self._spec.limits):
            self._queue.enqueue(trial, f"its worker {how}")
        else:
            summary = f"lost its worker {trial.losses} times; the last {how}"
            self._record(trial, "failed", f"The worker {cause}\n{summary}")

    def fail_pending(self, trial: TrialRow, error: str) -> None:
        """Take a waiting trial out of the queue, and record it as failed."""
        self._queue.pending.remove(trial.number)
        self._record(trial, "failed", error)

    def warn(self, *warnings: str) -> None:
        """Show a worker's warnings on the experiment."""
        for warning in filter(None, warnings):
            self._row.warn(storable(warning)[: size_limits.WARNING_LENGTH])

    def _close(self, attempt: OpenAttempt, outcome: str, own_seconds: float = math.inf) -> None:
        self._queue.release(attempt)
        attempt.close(outcome, own_seconds)
        self._row.usage = sum_usage(self._row.usage, attempt.row.usage)
        self._row.repeated_steps += attempt.repeated_steps

    def _record(
        self,
        trial: TrialRow,
        outcome: Literal["reached", "completed", "diverged", "failed"],
        error: str,
        step_seconds: float | None = None,
        reason: str | None = None,
        is_too_large: bool = False,
    ) -> None:
        """Save the trial's new state, give the search its result, and carry out the verdict."""
        step = trial.step
        if outcome == "reached":
            step = self._search.underway[trial.number]  # Its first value may come past its stop.
        is_saved = (
            trial.checkpoint_step == step and trial.checkpoint_size > 0 and trial.is_resumable
        )
        cost = (trial.usage or {}).get("cost", 0)
        metrics = trial.metrics
        if outcome in ("reached", "completed") and self._spec.derived:
            running = {number: attempt.trial for number, attempt in self._queue.running.items()}
            metrics = self._derived_metrics.update(trial, step, running)
        overrun = max(trial.step - step, 0)
        result = Result(
            trial.number,
            step,
            outcome,
            metrics,
            step_seconds,
            is_saved,
            cost,
            overrun,
            is_too_large,
        )
        trial.losses = 0
        trial.state = "paused" if outcome == "reached" else outcome
        if outcome == "completed":
            trial.rank_step = self._spec.max_steps
        elif outcome == "diverged":
            name = self._spec.goals.diverged(trial.metrics) or self._spec.metric
            value = trial.metrics.get(name, "not finite")
            trial.score, trial.reason = None, f"{name} was {value} at step {step}"
        elif outcome == "failed":
            trial.error = storable(error).strip()[-size_limits.ERROR_LENGTH :] or "it gave no cause"
            trial.score, trial.reason = None, storable(reason or trial.error.splitlines()[-1])[:500]
        self._writer.save(trial)
        self._runner.record(result)
        if verdict := self._search.verdict(result):
            self._queue.carry_out(verdict)

    def _count_wasted_trial(self, error: str) -> None:
        """Fail the search if its first trials all end without a goal's metric.

        A goal may be due only at the last step, so a misspelt one would let all train in full.
        """
        self._wasted_trials += 1
        wasted, most = self._wasted_trials, self._spec.limits.failures or _MOST_WASTED_TRIALS
        if not self._search.status.completed and wasted >= most:
            fault = f"{wasted} trials ended, and none had all goals. Of the last: {error}"
            self._search.status.fault = fault

    def _missing_goal(self, trial: TrialRow, outcome: str) -> str | None:
        """Return an error if the trial lacks a metric that is due by now.

        At a rung, the first objective and whatever Rungway measures are due. At the end, all are.
        """
        spec = self._spec
        missing = [n for n in spec.goals.names if n not in trial.metrics and n not in spec.derived]
        if unmeasured := next((n for n in missing if n in spec.accounted and n in _UNMEASURED), ""):
            return f"{unmeasured} was not measured: {_UNMEASURED[unmeasured]}"
        if not (spec.metric in missing or (missing and outcome == "completed")):
            return None
        reported = ", ".join(trial.metrics) or "nothing"
        early = trial.step < spec.max_steps and trial.metrics
        key = "interval" if spec.is_population else "min_steps"
        return f"it never reported {missing[0]}; by step {trial.step} it reported {reported}" + (
            f" (if the metric comes later, raise scheduler.{key})" if early else ""
        )


def _matches_in(attempt: OpenAttempt, update: Update) -> list[Played]:
    # As with metrics, a step that is trained again adds nothing, unless the code is new.
    known, found = attempt.row.start_step if attempt.has_other_code else attempt.trial.step, []
    for report in update["reports"]:
        if report["step"] > known and report.get("matches"):
            found.append(Played(update["trial"], report["step"], report["matches"]))
        known = max(known, report["step"])
    return found
