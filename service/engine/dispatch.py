"""The trials of one experiment: handing out their jobs, and settling what comes back."""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal

from rungway import caps
from rungway.protocol import Ending, Job, Update
from rungway.search.events import Event, Opened, Promoted, Result, Stopped
from rungway.search.factory import make_sampler, make_search
from rungway.search.search import Open
from rungway.service.engine.attempt import Attempt, storable
from rungway.service.engine.proposals import Proposals
from rungway.service.store.ledger import Ledger
from rungway.service.store.rows import ExperimentRow, TrialRow
from rungway.spec.experiment import Spec


class SamplerFailed(Exception):
    pass


class Dispatch:
    """A cache, folded from the database. It is thrown away whenever a transaction fails."""

    def __init__(
        self,
        ledger: Ledger,
        row: ExperimentRow,
        spec: Spec,
        lease_seconds: float,
        on_proposal: Callable[[], None],
    ) -> None:
        self.search = make_search(spec)
        self.obsolete_checkpoints: list[str] = []
        self._ledger = ledger
        self._row = row
        self._spec = spec
        self._lease_seconds = lease_seconds
        self._proposals = Proposals(make_sampler(spec), on_proposal)
        self._unsaved: list[Event] = []
        self._saved = 0
        for event in ledger.events(row.id):
            self.search.observe(event)
            self._proposals.observe(event)
            self._saved += 1
        self.attempts = {
            held.trial: Attempt(ledger, spec, ledger.trial(row.id, held.trial), held)
            for held in ledger.open_attempts(row.id)
        }
        self.queue = deque(sorted(self.search.underway.keys() - self.attempts.keys()))
        """Trials that owe a result and have no worker."""

    def _record(self, event: Event) -> None:
        self._unsaved.append(event)
        self.search.observe(event)
        self._proposals.observe(event)

    def save_events(self) -> None:
        if self._unsaved:
            self._ledger.add_events(self._row.id, self._saved, self._unsaved)
            self._saved += len(self._unsaved)
            self._unsaved = []

    def prepare_proposal(self) -> None:
        if self.search.closed_by() is None:
            self._proposals.upcoming()

    def next_decision(self, seconds_left: float) -> Opened | Promoted | Literal["sampling"] | None:
        decision = self.search.decide(seconds_left)
        if not isinstance(decision, Open):
            return decision
        proposal = self._proposals.upcoming()
        if not proposal.done():
            return "sampling"
        if error := proposal.exception():
            raise SamplerFailed(f"the sampler failed: {error!r}")
        if (params := proposal.result()) is not None:
            return Opened(decision.trial, params, decision.stop_step)
        self.search.space_is_exhausted = True
        return self.next_decision(seconds_left)

    def next_job(self, worker: str, seconds_left: float, in_memory: set[int]) -> Job | None:
        """`in_memory` are the trials that this worker could go on with in place."""
        if self.queue:
            return self.requeued_job(self.queue[0], worker, in_memory)
        decision = self.next_decision(seconds_left)
        if decision is None or decision == "sampling":
            return None
        self._record(decision)
        if isinstance(decision, Opened):
            trial = TrialRow(self._row.id, decision.trial, decision.params, self._proposals.origin)
        else:
            trial = self._ledger.trial(self._row.id, decision.trial)
        return self._assign(trial, worker, in_memory)

    def requeued_job(self, number: int, worker: str, in_memory: set[int]) -> Job:
        self.queue.remove(number)
        return self._assign(self._ledger.trial(self._row.id, number), worker, in_memory)

    def _assign(self, trial: TrialRow, worker: str, in_memory: set[int]) -> Job:
        attempt = Attempt.open(self._ledger, self._spec, trial, worker, trial.number in in_memory)
        self.attempts[trial.number] = attempt
        return attempt.job(self.search.underway[trial.number], self._lease_seconds)

    def held_by(self, worker: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.row.worker == worker]

    def attempt_for(self, worker: str, update: Update) -> Attempt | None:
        """The fence: only the open attempt's own worker may write to a trial."""
        attempt = self.attempts.get(update["trial"])
        if attempt and (attempt.row.worker, attempt.row.number) == (worker, update["attempt"]):
            return attempt
        return None

    def apply(self, attempt: Attempt, update: Update) -> None:
        self.obsolete_checkpoints += attempt.store(update)
        if attempt.has_diverged:
            self.end(attempt, Ending(outcome="diverged"))
        elif "ending" in update:
            self.end(attempt, update["ending"])
        else:
            attempt.save()

    def end(self, attempt: Attempt, ending: Ending) -> None:
        trial, outcome, error = attempt.trial, ending["outcome"], ending.get("error", "")
        if outcome in ("reached", "completed") and self._spec.metric not in trial.metrics:
            outcome, error = "failed", self._never_reported(trial)
        self._release(attempt, outcome, ending.get("seconds", math.inf))
        if outcome == "interrupted":
            self._requeue(trial, None)
        else:
            self._conclude(trial, outcome, error, ending.get("step_seconds"))

    def lose(self, attempt: Attempt, cause: str, blame: bool) -> None:
        """The worker is gone. Without `blame`, the fault was the service's or Ray's."""
        trial = attempt.trial
        self._release(attempt, "lost")
        trial.losses += blame
        cause = storable(cause)
        if trial.losses > self._spec.limits.retries:
            summary = f"lost its worker {trial.losses} times; the last {cause.splitlines()[0]}"
            self._conclude(trial, "failed", f"The worker {cause}\n{summary}", None)
        else:
            self._requeue(trial, f"its worker {cause.splitlines()[0]}")

    def _release(self, attempt: Attempt, outcome: str, own_seconds: float = math.inf) -> None:
        del self.attempts[attempt.trial.number]
        attempt.close(outcome, own_seconds)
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
    ) -> None:
        step = trial.step
        if outcome == "reached":
            step = self.search.underway[trial.number]  # A command may report past its stop.
        result = Result(trial.number, step, outcome, trial.metrics, step_seconds)
        self._record(result)
        trial.losses = 0
        trial.state = "paused" if outcome == "reached" else outcome
        if outcome == "completed":
            trial.rank_step = self._spec.max_steps
        elif outcome == "diverged":
            value = trial.metrics.get(self._spec.metric, "not finite")
            trial.score, trial.reason = None, f"{self._spec.metric} was {value} at step {step}"
        elif outcome == "failed":
            trial.error = storable(error).strip()[-caps.ERROR_LENGTH :] or "it gave no cause"
            trial.score, trial.reason = None, trial.error.splitlines()[-1][:500]
        verdict = self.search.verdict(result)
        if verdict:
            self._record(verdict)
        if isinstance(verdict, Promoted):
            self._requeue(trial, None)
            return
        if isinstance(verdict, Stopped):
            trial.state, trial.reason = "stopped", verdict.reason
        self._ledger.save(trial)

    def _never_reported(self, trial: TrialRow) -> str:
        reported = ", ".join(trial.metrics) or "nothing"
        early = trial.step < self._spec.max_steps and trial.metrics
        return (
            f"it never reported {self._spec.metric}; by step {trial.step} it reported {reported}"
            + (" (if the metric comes later, raise scheduler.min_steps)" if early else "")
        )

    def drop_spare_checkpoints(self) -> None:
        """Bring the checkpoints within `checkpoint_bytes`, as far as ended trials allow."""
        if not self._spec.limits.checkpoint_bytes:
            return
        excess = self._ledger.checkpoint_bytes(self._row.id) - self._spec.limits.checkpoint_bytes
        for trial in self._ledger.spare_checkpoint_holders(self._row.id) if excess > 0 else []:
            self.obsolete_checkpoints += trial.checkpoints
            excess -= trial.checkpoint_size + trial.best_checkpoint_size * (
                len(trial.checkpoints) - 1
            )
            trial.checkpoint = trial.checkpoint_step = None
            trial.best_checkpoint = trial.best_checkpoint_step = None
            trial.checkpoint_size = trial.best_checkpoint_size = 0
            self._ledger.save(trial)
            if excess <= 0:
                return
