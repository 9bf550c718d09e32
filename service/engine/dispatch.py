"""The trials of one experiment: handing out their jobs, and settling what comes back."""

import math
from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import Literal

from rungway.common import size_limits
from rungway.common.protocol import Ending, Job, OpponentSnapshot, Update
from rungway.common.usage import combined
from rungway.search.events import Opened, Played, Promoted, Result, Stopped, StoredEvent
from rungway.search.factory import make_search
from rungway.search.schedulers.base import Move
from rungway.search.search import Decision, Open
from rungway.service.engine.attempt import Attempt, shape_of, storable
from rungway.service.engine.derived_metrics import DerivedMetrics
from rungway.service.engine.diagnosis import Diagnosis
from rungway.service.engine.matching import Pairing, pair
from rungway.service.engine.proposals import Proposals
from rungway.service.engine.retention import Retention
from rungway.service.engine.seating import Seating
from rungway.service.store.rows import ExperimentRow, TrialRow, WorkerRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.spec.methods import PopulationSpec
from rungway.spec.resources import Resources, Setting

_RETRAINING = (
    "limits.checkpoint_bytes dropped checkpoints of trials that were promoted later, so "
    "they trained again from step 1"
)
_MOST_WASTED = 3
_UNMEASURED = {
    "energy": "its worker could read no energy counter (RAPL, or NVML for a GPU)",
    "peak_gpu_memory": "that needs torch to use a GPU in the worker's own process",
}


class SamplerFailed(Exception):
    pass


class Dispatch:
    """A cache, folded from the database. It is thrown away whenever a transaction fails."""

    def __init__(
        self,
        ledger: StoreWriter,
        row: ExperimentRow,
        spec: Spec,
        workers: Mapping[str, WorkerRow],
        lease_seconds: float,
        on_proposal: Callable[[], None],
    ) -> None:
        ledger.allow_long_pause()
        self.search = make_search(spec)
        self.retention = Retention(ledger, row, spec)
        self.seating = Seating(spec)
        self.is_sampling = False
        """Whether `queue_ahead` last stopped for the sampler."""
        self._ledger = ledger
        self._row = row
        self._spec = spec
        self._workers = workers
        self._lease_seconds = lease_seconds
        self._settings: dict[int, Setting] = {}
        self._resources: dict[str, Resources] = {}
        self._proposals = Proposals(self.search.proposer, on_proposal)
        self._appraisal = DerivedMetrics(ledger, spec, self.search)
        self._ancestors: dict[int, int] = {}  # each clone's first
        self._unsaved: list[StoredEvent] = []
        self._saved = 0
        self._diagnosis = Diagnosis(row, spec)
        self._wasted = 0  # trials that trained to their end, and lacked a goal
        for event in ledger.events(row.id):
            self._observe(event)
            self._saved += 1
        self.attempts = {
            held.trial: Attempt(
                ledger, spec, ledger.trial(row.id, held.trial), held, workers[held.worker]
            )
            for held in ledger.open_attempts(row.id)
        }
        self.queue = deque(sorted(self.search.underway.keys() - self.attempts.keys()))
        """Trials that owe a result and have no worker."""

    def _observe(self, event: StoredEvent) -> None:
        self.search.take(event)
        self._diagnosis.observe(event)
        if isinstance(event, Opened) and self._spec.apply:
            self._settings[event.trial] = self._spec.setting_of(event.params)
        if isinstance(event, Opened) and event.parent is not None:
            self._ancestors[event.trial] = self._ancestors.get(event.parent, event.parent)

    def _record(self, event: StoredEvent) -> None:
        self._unsaved.append(event)
        self._observe(event)
        self._diagnosis.review()
        self.retention.keep_donors(self.search.donors)

    def settle(self) -> None:
        """Write what is still only in memory."""
        self.retention.settle()
        if self._unsaved:
            self._ledger.add_events(self._row.id, self._saved, self._unsaved)
            self._saved += len(self._unsaved)
            self._unsaved = []

    def prepare_proposal(self) -> None:
        if self.search.closed_by() is None:
            self._proposals.under_way()

    def next_decision(
        self, seconds_left: float, has_worker: bool = False
    ) -> Decision | Literal["sampling"] | None:
        """Only a worker that asks sets off a sampler that does not work ahead."""
        decision = self.search.decide(seconds_left)
        if not (isinstance(decision, Open) and decision.needs_proposal):
            return decision
        proposal = self._proposals.upcoming() if has_worker else self._proposals.under_way()
        if proposal is None:
            return decision
        if not proposal.done():
            return "sampling"
        if error := proposal.exception():
            raise SamplerFailed(f"the sampler failed: {error!r}")
        if proposal.result() is not None:
            return decision
        self.search.exhaust_space()
        return self.next_decision(seconds_left, has_worker)

    def next_job(self, worker: str, seconds_left: float, in_memory: set[int]) -> Job | None:
        """`in_memory` are the trials that this worker could go on with in place."""
        if self._spec.apply:
            self.queue_ahead(seconds_left)
            own = self._workers[worker].setting
            fitting = next((trial for trial in self.queue if self._settings[trial] == own), None)
            return None if fitting is None else self.requeued_job(fitting, worker, in_memory)
        if self.queue:
            return self.requeued_job(self.queue[0], worker, in_memory)
        while isinstance(decision := self.next_decision(seconds_left, has_worker=True), Stopped):
            self._carry_out(decision)
        if decision is None or decision == "sampling" or self.search.tally.fault:
            return None
        if isinstance(decision, Open):
            trial = self._open(decision)
        else:
            self._record(decision)
            trial = self._ledger.trial(self._row.id, decision.trial)
        return self._assign(trial, worker, in_memory, is_new=isinstance(decision, Open))

    def resources_for(self, setting: Setting | None) -> Resources:
        if (key := repr(setting)) not in self._resources:
            self._resources[key] = self._spec.under(setting or {}).resources
        return self._resources[key]

    def pairing(self, among: Container[str] | None = None) -> Pairing:
        busy = {attempt.row.worker for attempt in self.attempts.values()}
        free = {
            id: worker.setting or {}
            for id, worker in self._workers.items()
            if id not in busy and (among is None or id in among)
        }
        return pair((self._settings[trial] for trial in self.queue), free)

    def queue_ahead(self, seconds_left: float) -> None:
        """Until a trial needs a new worker, since only a trial's parameters say what kind."""
        most, self.is_sampling = self._spec.limits.concurrent or math.inf, False
        while len(self.attempts) + len(self.queue) < most and self.pairing().lacking is None:
            decision = self.next_decision(seconds_left, has_worker=True)
            self.is_sampling = decision == "sampling"
            if decision is None or decision == "sampling" or self.search.tally.fault:
                return
            if isinstance(decision, Open):
                self._ledger.add(self._open(decision))
                self.queue.append(decision.trial)
                if self._spec.repeats > 1:  # It may repeat one that was dropped.
                    self.drop_excluded()
            else:
                self._carry_out(decision)

    def drop_excluded(self) -> None:
        """Trials wait behind one whose setting no worker can have, until the space rules it out."""
        for number in list(self.queue) if self._spec.apply else ():
            trial = self._ledger.trial(self._row.id, number)
            if not (
                trial.attempts or self._spec.configurations.keeps(trial.params, self._spec.apply)
            ):
                self.queue.remove(number)
                error = f"it had not begun when the space ruled out {self._settings[number]}"
                self._conclude(trial, "failed", error, None)

    def queue_promotions(self, count: int, seconds_left: float) -> None:
        """Until so many trials wait for a worker. Only then is it known how many are to share."""
        while len(self.queue) < count:
            decision = self.search.decide(seconds_left)
            if self.search.tally.fault or not isinstance(decision, Promoted | Stopped):
                return
            self._carry_out(decision)

    def _open(self, decision: Open) -> TrialRow:
        proposal = self._proposals.upcoming().result() if decision.needs_proposal else None
        opened = self.search.open(decision, proposal)
        trial = TrialRow(self._row.id, opened.trial, opened.params, opened.origin, opened.parent)
        trial.start_step = trial.step = opened.start_step
        if opened.parent is not None:
            trial.checkpoint = self.retention.donated(opened.parent, opened.start_step)
            trial.checkpoint_step = opened.start_step
        self._record(opened)
        return trial

    def _carry_out(self, move: Move) -> None:
        self._record(move)
        if isinstance(move, Stopped):
            self._ledger.stop_trials(self._row.id, {move.trial: storable(move.reason)})
        else:
            self._requeue(self._ledger.trial(self._row.id, move.trial), None)

    def requeued_job(self, number: int, worker: str, in_memory: set[int]) -> Job:
        self.queue.remove(number)
        return self._assign(self._ledger.trial(self._row.id, number), worker, in_memory)

    def _assign(
        self, trial: TrialRow, worker: str, in_memory: set[int], is_new: bool = False
    ) -> Job:
        holder, in_place = self._workers[worker], trial.number in in_memory
        attempt = Attempt.open(self._ledger, self._spec, trial, holder, in_place, is_new)
        self.attempts[trial.number] = attempt
        if trial.is_stripped:
            self._row.warn(_RETRAINING)
        ancestor = self._ancestors.get(trial.number, trial.number)
        shape = shape_of(self.resources_for(holder.setting))
        job = attempt.job(self.search.underway[trial.number], self._lease_seconds, ancestor, shape)
        if opponents := self.search.opponents(trial.number):
            job["opponents"] = [
                OpponentSnapshot(
                    trial=point[0],
                    step=point[1],
                    params=params,
                    checkpoint=self.retention.donated(*point),
                    share=share,
                )
                for point, params, share in opponents
            ]
        return job

    @property
    def has_room(self) -> bool:
        """Under `limits.concurrent`."""
        return len(self.attempts) < self._spec.limits.most_at_once

    def held_by(self, worker: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.row.worker == worker]

    def attempt_for(self, worker: str, update: Update) -> Attempt | None:
        """The fence: only the open attempt's own worker may write to a trial."""
        attempt = self.attempts.get(update["trial"])
        if attempt and (attempt.row.worker, attempt.row.number) == (worker, update["attempt"]):
            return attempt
        return None

    def check(self, attempt: Attempt, update: Update) -> None:
        attempt.check(update, {each.point for each in self.search.opponents(update["trial"])})

    def apply(self, attempt: Attempt, update: Update) -> None:
        known = attempt.trial.step  # As with metrics, a step that is trained again adds nothing.
        for report in update["reports"]:
            if report["step"] > known and report.get("matches"):
                self._record(Played(update["trial"], report["step"], report["matches"]))
            known = max(known, report["step"])
            self.warn(*report.get("warnings", ()))
        self.retention.release(attempt.store(update))
        self._diagnosis.watch(attempt.trial, self.search.underway[update["trial"]])
        if attempt.has_diverged:
            self.end(attempt, Ending(outcome="diverged"))
        elif "ending" in update:
            self.end(attempt, update["ending"])
        else:
            attempt.save()

    def end(self, attempt: Attempt, ending: Ending) -> None:
        trial, outcome, error = attempt.trial, ending["outcome"], ending.get("error", "")
        if outcome in ("reached", "completed") and (lack := self._lack(trial, outcome)):
            has_overrun = trial.step > self.search.underway[trial.number]
            if outcome == "completed" and (self._spec.metric in trial.metrics or has_overrun):
                self._count_wasted(lack)
            outcome, error = "failed", lack
        self.warn(ending.get("warning", ""), *ending.get("warnings", ()))
        if ending.get("starts_over") and trial.parent is None:
            trial.is_resumable = False
        self._release(attempt, outcome, ending.get("seconds", math.inf))
        if "data_seconds" in ending:
            waited = max(0, min(attempt.row.seconds, ending["data_seconds"]))
            trial.data_seconds = (trial.data_seconds or 0) + waited
            self._row.data_seconds += waited
            self._row.job_seconds += attempt.row.seconds
        if outcome == "interrupted":
            self._requeue(trial, None)
        else:
            self._conclude(trial, outcome, error, ending.get("step_seconds"), ending.get("reason"))

    def warn(self, *warnings: str) -> None:
        """Show what a worker has said on the experiment."""
        for warning in filter(None, warnings):
            self._row.warn(storable(warning)[: size_limits.WARNING_LENGTH])

    def _count_wasted(self, lack: str) -> None:
        """A goal may be due only at the end, so a misspelt one would have all train in full."""
        tally, self._wasted = self.search.tally, self._wasted + 1
        if not tally.completed and self._wasted >= (self._spec.limits.failures or _MOST_WASTED):
            tally.fault = (
                f"{self._wasted} trials ended, and none had all goals. Of the last: {lack}"
            )

    def lose(self, attempt: Attempt, cause: str, blame: bool) -> None:
        """The worker is gone. Without `blame`, the fault was the service's or Ray's."""
        trial = attempt.trial
        self._release(attempt, "lost")
        trial.losses += blame
        cause = storable(cause)
        how, _, last_words = cause.partition("\n")
        if blame and last_words:
            attempt.add_last_words(last_words)
        if trial.losses > self._spec.limits.retries:
            summary = f"lost its worker {trial.losses} times; the last {how}"
            self._conclude(trial, "failed", f"The worker {cause}\n{summary}", None)
        else:
            self._requeue(trial, f"its worker {how}")

    def _release(self, attempt: Attempt, outcome: str, own_seconds: float = math.inf) -> None:
        del self.attempts[attempt.trial.number]
        attempt.close(outcome, own_seconds)
        self._row.usage = combined(self._row.usage, attempt.row.usage)
        self._row.repeated_steps += attempt.repeated_steps

    def _requeue(self, trial: TrialRow, reason: str | None) -> None:
        trial.state, trial.reason = "pending", reason
        self._ledger.save(trial)
        self.queue.append(trial.number)

    def _conclude(
        self,
        trial: TrialRow,
        outcome: Literal["reached", "completed", "diverged", "failed"],
        error: str,
        step_seconds: float | None,
        reason: str | None = None,
    ) -> None:
        step = trial.step
        if outcome == "reached":
            step = self.search.underway[trial.number]  # Its first value may come past its stop.
        is_saved = (
            trial.checkpoint_step == step and trial.checkpoint_size > 0 and trial.is_resumable
        )
        cost = (trial.usage or {}).get("cost", 0)
        metrics = trial.metrics
        if outcome in ("reached", "completed"):
            running = {number: attempt.trial for number, attempt in self.attempts.items()}
            metrics = self._appraisal.settle(trial, step, running)
        overrun = max(trial.step - step, 0)
        result = Result(trial.number, step, outcome, metrics, step_seconds, is_saved, cost, overrun)
        trial.losses = 0
        self.seating.clear(trial.number)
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
        self._ledger.save(trial)
        self._record(result)
        if verdict := self.search.verdict(result):
            self._carry_out(verdict)

    def _lack(self, trial: TrialRow, outcome: str) -> str | None:
        """A rung needs the first objective, and what Rungway measures. The rest may come last."""
        spec = self._spec
        missing = [n for n in spec.goals.names if n not in trial.metrics and n not in spec.derived]
        if unmeasured := next((n for n in missing if n in spec.accounted and n in _UNMEASURED), ""):
            return f"{unmeasured} was not measured: {_UNMEASURED[unmeasured]}"
        if not (spec.metric in missing or (missing and outcome == "completed")):
            return None
        reported = ", ".join(trial.metrics) or "nothing"
        early = trial.step < self._spec.max_steps and trial.metrics
        setting = "interval" if isinstance(spec.scheduler, PopulationSpec) else "min_steps"
        return f"it never reported {missing[0]}; by step {trial.step} it reported {reported}" + (
            f" (if the metric comes later, raise scheduler.{setting})" if early else ""
        )
