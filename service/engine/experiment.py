"""One experiment's life: its state, its clock, its workers' calls, and how it ends."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Action, Ending, Order, SyncAnswer, SyncRequest, Update
from rungway.common.usage import combined
from rungway.search.budget.cost import reserve
from rungway.service.engine.attempt import Attempt, storable
from rungway.service.engine.billing import check_reading
from rungway.service.engine.dispatch import Dispatch, SamplerFailed
from rungway.service.engine.elastic_scaling import ElasticScaling
from rungway.service.engine.handout import Handout
from rungway.service.errors import Conflict, Invalid
from rungway.service.store.rows import ExperimentRow, WorkerRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import amend, load_spec
from rungway.spec.methods import PopulationSpec
from rungway.wire import ENDED, ExperimentState

_CLOCK_SAVE_SECONDS = 1.0
_STALE_USAGE_SECONDS = 15
_LAST_SECONDS = 0.5  # of the money; a few ticks of the engine
_NEWS = {"broken", "packing", "warning"}


def _has_news(attempt: Attempt, update: Update) -> bool:
    is_due = "usage" in update and attempt.bill.unread_seconds > _STALE_USAGE_SECONDS
    return bool(update["reports"] or update["output"] or "ending" in update or is_due)


class Experiment:
    """Every method runs inside a transaction, which `settle` closes."""

    def __init__(
        self,
        ledger: StoreWriter,
        row: ExperimentRow,
        lease_seconds: float,
        on_proposal: Callable[[], None],
    ) -> None:
        self.row = row
        self.spec = load_spec(row.spec)
        self.workers = {worker.id: worker for worker in ledger.workers(row.id)}
        self.has_work = False
        self._ledger = ledger
        self._lease_seconds = lease_seconds
        self._on_proposal = on_proposal
        self.dispatch = self._fold()
        self.widening = ElasticScaling(self.spec, row.warn)
        self._stored = dataclasses.replace(row)
        self._unsaved_seconds = 0.0
        self._is_out_of_money = False
        self._idle: set[str] = set()  # the workers whose last call found them no job

    def _fold(self) -> Dispatch:
        return Dispatch(
            self._ledger, self.row, self.spec, self.workers, self._lease_seconds, self._on_proposal
        )

    # The clock

    @property
    def _seconds_used(self) -> float:
        return self.row.seconds + self._unsaved_seconds

    @property
    def _seconds_left(self) -> float:
        """Until trials are asked to save, which is a step or so before the hard cap."""
        limit = self.spec.limits.time
        if limit is None:
            return math.inf
        return (
            limit
            - min(limit / 10, self.dispatch.search.tally.step_seconds + 1)
            - self._seconds_used
        )

    def tick(self, seconds: float, has_workers: bool, hindered: Container[str]) -> None:
        """The time that `hindered` workers wait counts against no limit."""
        dispatch, limits = self.dispatch, self.spec.limits
        if self.row.state == "running" and has_workers and dispatch.search.opened:
            self._unsaved_seconds += seconds
        if self._unsaved_seconds >= _CLOCK_SAVE_SECONDS:
            self._save_clock()
            dispatch.retention.drop_spares(dispatch.search.seated)
        self.widening.watch((a, self._ranks_of(a)) for a in dispatch.attempts.values())
        sharers = Counter(attempt.row.worker for attempt in dispatch.attempts.values())
        for attempt in list(dispatch.attempts.values()):
            attempt.bill.unread_seconds += seconds / sharers[attempt.row.worker]
            attempt.age += 0 if attempt.row.worker in hindered else seconds
            if limits.trial_time and attempt.trial.seconds + attempt.age > limits.trial_time:
                error = f"it ran past limits.trial_time ({limits.trial_time:g} s)"
                dispatch.end(attempt, Ending(outcome="failed", error=error))
                self.remove_worker(attempt.row.worker, "was ended for its trial's hang", False)

    def _mind_the_money(self) -> bool:
        """Near `limits.cost`, trials are asked to save. Says whether they must stop at once."""
        if not (limit := self.spec.limits.cost):
            return False
        attempts = self.dispatch.attempts.values()
        left = limit - (self.row.usage or {}).get("cost", 0) - sum(a.bill.cost for a in attempts)
        burn = sum(self.workers[id].price for id in {attempt.row.worker for attempt in attempts})
        seconds = left / burn if burn else math.copysign(math.inf, left)
        is_near = left <= reserve(limit, burn, self.dispatch.search.tally.step_seconds)
        self._is_out_of_money |= is_near or seconds <= _LAST_SECONDS
        return seconds <= _LAST_SECONDS

    def _save_clock(self) -> None:
        self.row.seconds, self._unsaved_seconds = self._seconds_used, 0

    # Workers

    @property
    def _hands_out_work(self) -> bool:
        return self.row.state == "running" and self._seconds_left > 0 and not self._is_out_of_money

    @property
    def demand(self) -> int:
        """How many workers could be busy now."""
        dispatch = self.dispatch
        more = 0.0
        if self._hands_out_work and self.spec.apply:
            more = len(dispatch.queue)
        elif self._hands_out_work:
            room = dispatch.search.room_for_trials(self._seconds_left)
            more = len(dispatch.queue) + max(room, int(self.has_work and not dispatch.queue))
        return int(min(len(dispatch.attempts) + more, self.spec.limits.most_at_once))

    @property
    def longest_job(self) -> float:
        """The seconds that it has left, if more ranks could shorten it. A member's jobs are one."""
        if self.widening.ceiling == self.widening.least:
            return 0
        search, is_member = self.dispatch.search, isinstance(self.spec.scheduler, PopulationSpec)
        left = (
            self.widening.seconds_left(
                attempt,
                self._ranks_of(attempt),
                self.spec.max_steps if is_member else search.underway[trial],
                search.tally.step_seconds,
            )
            for trial, attempt in self.dispatch.attempts.items()
        )
        return min(max(left, default=0), self._seconds_left)

    def _ranks_of(self, attempt: Attempt) -> int:
        return self.workers[attempt.row.worker].ranks

    def add_worker(self, worker: WorkerRow) -> None:
        self._ledger.add(worker)
        self.workers[worker.id] = worker

    def remove_worker(self, id: str, cause: str, blame: bool) -> None:
        held = self.dispatch.held_by(id)
        if blame and id in self.workers:
            summary = storable(cause).partition("\n")[0]
            blame = not self.widening.fall_back(self.workers[id].ranks, f"a worker {summary}")
            if blame and held:
                self.dispatch.warn(f"a worker was replaced, as it {summary}")
        for attempt in held:
            # Of several, none is blamed: they are retried apart, and the culprit shows itself.
            self.dispatch.lose(attempt, cause, blame and len(held) == 1)
        if blame and self.dispatch.seating.allows_packs:
            self.dispatch.seating.suspect([attempt.row.trial for attempt in held])
        self._idle.discard(id)
        if worker := self.workers.pop(id, None):
            self._ledger.remove(worker)

    def sync(self, id: str, request: SyncRequest, retiring: bool, draining: bool) -> SyncAnswer:
        """Store a worker's news and choose its next jobs. `draining`: the service is stopping."""
        worker, dispatch = self.workers[id], self.dispatch
        if request["sequence"] == worker.sequence and worker.answer:
            return worker.answer
        if request["sequence"] <= worker.sequence:
            raise Conflict(f"call {request['sequence']} was overtaken by call {worker.sequence}")
        if len({update["trial"] for update in request["updates"]}) < len(request["updates"]):
            raise Invalid("a call holds at most one update for each trial")
        paired = [(dispatch.attempt_for(id, update), update) for update in request["updates"]]
        for attempt, update in paired:
            if attempt:
                dispatch.check(attempt, update)

        check_reading(overhead := {"cpu_seconds": request.get("overhead", 0)})

        orders, in_memory, wrote = [], set(), False
        # A delayed copy of an idle call can be given a job that the worker never hears of.
        heard = {attempt for attempt, _ in paired}
        for unheard in dispatch.held_by(id):
            if unheard not in heard:
                dispatch.end(unheard, Ending(outcome="interrupted"))
        for attempt, update in paired:
            if attempt is None:
                orders.append(
                    Order(trial=update["trial"], attempt=update["attempt"], action="drop")
                )
            elif _has_news(attempt, update):
                dispatch.apply(attempt, self._excused(update, worker.ranks))
                wrote = True
                if attempt.row.outcome == "reached":
                    in_memory.add(update["trial"])
        if wrote and "overhead" in request:
            self.row.usage = combined(self.row.usage, overhead)
        dispatch.warn(request.get("warning", ""))
        if "packing" in request:
            self.row.packing = storable(request["packing"])[:500]
        is_broken = "broken" in request and self.row.state == "running"
        if is_broken and not self.widening.fall_back(worker.ranks, storable(request["broken"])):
            self.fail(f"the trial's code could not be loaded:\n{request['broken']}")
        retiring |= self.widening.is_too_wide(worker.ranks)
        if self.row.state == "running" and self._cannot_go_on:
            self._conclude()

        pauses = draining or not self._hands_out_work
        handout = Handout(
            self.spec, dispatch, self.workers, self._idle, self._seconds_left, lambda: self.demand
        )
        for held in dispatch.held_by(id) if pauses or retiring else handout.surplus(id):
            action: Action = "pause" if pauses else "yield"
            orders.append(Order(trial=held.row.trial, attempt=held.row.number, action=action))
        answer = SyncAnswer(jobs=[], orders=orders, retire=False)
        if not pauses:
            wanted = 0 if retiring else request["wanted"]
            handout.fill(answer, id, wanted, in_memory, request.get("is_pack", False))
        is_empty, jobs = not dispatch.held_by(id), answer["jobs"]
        if jobs:
            self.row.reason = None  # It waits no longer.
        answer["retire"] = is_empty and (retiring or draining or self.row.state != "running")
        if is_empty and not answer["retire"]:
            self._idle.add(id)
        else:
            self._idle.discard(id)
        # A call that changed nothing is safe to repeat as it is, so it costs no write.
        if (wrote or jobs) and id in self.workers:
            worker.sequence, worker.answer = request["sequence"], answer
            self._ledger.save(worker)
        return answer

    def _excused(self, update: Update, ranks: int) -> Update:
        """A trial that fails on ranks that it did not need goes on without them."""
        ending = update.get("ending") or Ending(outcome="reached")
        has_failed = ending["outcome"] == "failed"
        if has_failed and self.widening.fall_back(ranks, storable(ending.get("error", ""))):
            excused = update.copy()
            excused["ending"] = Ending(outcome="interrupted")
            return excused
        return update

    def has_nothing_to_say(self, id: str, request: SyncRequest) -> bool:
        """Whether a call only shows that its job goes on, and may. It needs no transaction."""
        if len(request["updates"]) != 1 or request["wanted"] or request.keys() & _NEWS:
            return False
        (update,) = request["updates"]
        attempt = self.dispatch.attempt_for(id, update)
        return self._hands_out_work and attempt is not None and not _has_news(attempt, update)

    @property
    def _cannot_go_on(self) -> bool:
        tally = self.dispatch.search.tally
        return tally.only_fails or tally.fault is not None

    # What users ask for

    def pause(self) -> None:
        self._require("paused", "running", "paused")
        self._enter("paused", None)

    def resume(self) -> None:
        self._require("resumed", "running", "paused")
        self._enter("running", None)

    def cancel(self) -> None:
        self._require("cancelled", "running", "paused", "cancelled")
        self._end("cancelled", None, "the experiment was cancelled")

    def amend(self, change: Mapping[str, Any]) -> None:
        """Change the limits or the space. An ended experiment goes on, if that leaves it work."""
        self._require("changed", "running", "paused", "finished", "failed")
        spec = amend(self.spec, change)
        if spec.resources != self.spec.resources:
            self.widening = ElasticScaling(spec, self.row.warn)
        kept = [warning for warning in self.row.warnings if warning not in self.spec.warnings()]
        self.spec, self.row.spec, self.row.warnings = spec, spec.as_json(), spec.warnings() + kept
        earlier, self.dispatch = self.dispatch.attempts, self._fold()
        for number, attempt in self.dispatch.attempts.items():
            attempt.age, attempt.bill = earlier[number].age, earlier[number].bill
        self._is_out_of_money = False
        if self.row.state in ENDED:
            self._enter("running", None)
            for number in self.dispatch.queue:
                trial = self._ledger.trial(self.row.id, number)
                trial.state, trial.reason = "pending", None
                self._ledger.save(trial)
        self.dispatch.drop_excluded()

    def _require(self, action: str, *states: ExperimentState) -> None:
        if self.row.state not in states:
            mend = "" if self.row.state == "cancelled" else "; raise its limits to go on"
            raise Conflict(
                f"experiment {self.row.id} is {self.row.state}, so it cannot be {action}{mend}"
            )

    # Ending

    def settle(self) -> None:
        """End the experiment if it is over, and write what is still only in memory."""
        self.has_work = False
        if self.row.state == "running":
            try:
                self._look_for_work()
            except SamplerFailed as error:
                self.fail(str(error))
        self.dispatch.settle()
        if self.row != self._stored:
            self._ledger.save(self.row)
            self._stored = dataclasses.replace(self.row)

    def _look_for_work(self) -> None:
        dispatch, seconds_left = self.dispatch, self._seconds_left
        is_late = self._seconds_used >= (self.spec.limits.time or math.inf)
        if self._mind_the_money() or self._cannot_go_on or is_late:
            self._conclude()
        elif not self._hands_out_work:
            if not dispatch.attempts:
                self._conclude()
        elif self.spec.apply:
            dispatch.queue_ahead(seconds_left)
            self.has_work = dispatch.has_room and bool(dispatch.pairing().workers)
            if not (dispatch.attempts or dispatch.queue or dispatch.is_sampling):
                self._conclude()
        elif dispatch.queue or (decision := dispatch.next_decision(seconds_left)):
            self.has_work = dispatch.has_room and (bool(dispatch.queue) or decision != "sampling")
        elif not dispatch.attempts:
            self._conclude()
        if self.row.state == "running" and self._cannot_go_on:  # A plugin failed just now.
            self._conclude()

    def _conclude(self) -> None:
        search, tally, spec = self.dispatch.search, self.dispatch.search.tally, self.spec
        board = self._ledger.leaderboard(self.row).page(0, 1)
        casualty = self._ledger.last_casualty(self.row.id)
        example = ""
        if casualty:
            example = f"; trial {casualty.number} {casualty.state}: {casualty.reason}"
        limit = search.closed_by(self._seconds_left)
        if self._seconds_left <= 0:
            limit = "limits.time"
        elif self._is_out_of_money:
            limit = "limits.cost"
        if tally.fault:
            self.fail(tally.fault)
        elif tally.only_fails:
            self.fail(
                f"{tally.failures_in_a_row} trials in a row failed (limits.failures){example}"
            )
        elif not (board["items"] or "note" in board):
            self.fail(f"no trial gave a valid result{example or f' within {limit}'}")
        else:
            reason = board.get("note")
            furthest = board["items"][0]["step"] if board["items"] else 0
            if furthest and not tally.completed:
                reason = (
                    f"no trial reached max_steps ({spec.max_steps}) within {limit}: the leader "
                    f"is at step {furthest}{example}. Extend the limits to go on"
                )
            elif furthest and spec.constraints and board["items"][0]["state"] != "completed":
                reason = f"no fully trained trial is feasible: the leader is at step {furthest}"
            elif furthest and tally.space_is_exhausted:
                reason = "every configuration of the space was tried"
            ended = f"{limit} ended the search"
            self._ledger.stop_trials(
                self.row.id,
                {n: f"{storable(said)} ({ended})" for n, said in search.standings() if said},
            )
            self._end("finished", reason, f"it was not among the best when {ended}")

    def fail(self, reason: str) -> None:
        self._end("failed", storable(reason)[-size_limits.ERROR_LENGTH :], "the experiment failed")

    def _end(self, state: ExperimentState, reason: str | None, for_trials: str) -> None:
        held = list(self.dispatch.attempts.values())
        for attempt in held:
            self.dispatch.end(attempt, Ending(outcome="interrupted"))
        # Only now, or removing a worker would count the rest of its batch as lost.
        for worker in {attempt.row.worker for attempt in held}:
            self.remove_worker(worker, "was ended with its experiment", blame=False)
        self._ledger.stop_unfinished_trials(self.row.id, for_trials)
        self.dispatch.retention.drop_spares(self.dispatch.search.seated)
        self._enter(state, reason)

    def _enter(self, state: ExperimentState, reason: str | None) -> None:
        self._save_clock()
        self.row.state, self.row.reason = state, reason
