"""The PBT search, which PB2 and leagues use too: a population under an experiment's limits."""

import math

from rungway.search.budget.limited_search import LimitedSearch, TrialProgress
from rungway.search.events import (
    MANUAL,
    Event,
    Opened,
    Promoted,
    Recalled,
    Result,
    Retried,
    StoredEvent,
    Suggested,
)
from rungway.search.population.explorer import Explorer
from rungway.search.population.scheduler import NextTrial, PopulationScheduler
from rungway.search.samplers.proposer import Proposal, Proposer
from rungway.search.search import Decision, OpenTrial, TrialStep
from rungway.spec.experiment import Limits
from rungway.wire import Params

_NO_STATE = (
    "trial {trial} had saved no state at step {step}, so no clone could start from it. Use "
    "trial.track(...) or trial.checkpoint_dir, or in a command write to RUNGWAY_CHECKPOINT_DIR"
)


class PopulationSearch(LimitedSearch):
    """Advances the members together. If the limits let only one finish, the leader does."""

    def __init__(
        self,
        population: PopulationScheduler,
        explorer: Explorer,
        proposer: Proposer,
        limits: Limits,
    ) -> None:
        super().__init__(population, proposer, limits)
        self._population = population
        self._explorer = explorer
        self._params: dict[int, Params] = {}
        self._has_saved = False

    @property
    def donors(self) -> set[TrialStep]:
        return self._population.donors

    @property
    def members(self) -> set[int]:
        return set(self._alive)

    def observe(self, event: Event) -> None:
        super().observe(event)
        if isinstance(event, Recalled | Suggested):
            return
        self._explorer.observe(event)
        if isinstance(event, Opened):
            self._params[event.trial] = event.params
        elif isinstance(event, Result) and event.outcome == "reached":
            self._has_saved |= event.is_saved
            if not self._has_saved:
                self._search_status.fault = _NO_STATE.format(trial=event.trial, step=event.step)

    def observe_stored(self, event: StoredEvent) -> None:
        super().observe_stored(event)
        if isinstance(event, Retried):
            # Its place has been filled, so it joins as a trial that a user adds would.
            stop_step = self._population.next_stop(event.trial, event.step)
            params = self._params[event.trial]
            self._population.observe(
                Opened(event.trial, params, stop_step, MANUAL, None, event.step)
            )
            self._alive[event.trial] = TrialProgress(event.step, event.step, event.step)
            self.observe(Promoted(event.trial, stop_step))

    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        if self._steps_left() <= 0:
            return None
        if (leader := self._leader_in_reach(seconds_left)) is not None:
            progress = self._alive[leader]
            spare_steps = self._steps_left() - (self._max_steps - progress.charged)
            # If another member went first, the next chance would come an interval later.
            interval = self._population.next_stop(leader, 0)
            delay = interval * self._search_status.step_seconds
            is_short_of_steps = spare_steps < interval or self._starves_leader(leader, interval)
            is_late = self._is_tight(self._seconds_to_finish(leader) + delay, seconds_left)
            if (is_short_of_steps or is_late) and leader not in self.underway:
                return self._promote(leader)
            if is_short_of_steps:
                return None
        elif self._is_short_of_money():
            return None
        move = self._population.next_move(can_sample=not self._search_status.space_is_exhausted)
        if isinstance(move, NextTrial):
            stop_step = self._stop_within_steps(self.opened, move.step)
            return OpenTrial(self.opened, stop_step, move.parent is None, move.parent, move.step)
        return self._promote(move.trial) if isinstance(move, Promoted) else move

    def _starves_leader(self, leader: int, steps: int) -> bool:
        """Return whether `steps` of another member would cost what the leader needs to finish."""
        own = (self._max_steps - self._alive[leader].charged) * self._cost_budget.step_cost(leader)
        return self._cost_left() < own + steps * self._cost_budget.step_cost()

    def _leader_in_reach(self, seconds_left: float) -> int | None:
        """Return the most advanced trial, if none has finished and the limits let this one."""
        limits = self._limits
        if self._search_status.completed or not (limits.steps or limits.time or limits.cost):
            return None

        def order(trial: int) -> tuple[int, bool, object]:
            # At equal steps the best member trains first, so one that is underway leads.
            progress = self._alive[trial]
            return -progress.step, trial not in self.underway, progress.standing or trial

        leader = min(filter(self._population.competes, self._alive), key=order, default=None)
        if leader is None:
            return None
        progress = self._alive[leader]
        has_steps = self._max_steps - progress.charged <= self._steps_left()
        return leader if has_steps and self._seconds_to_finish(leader) <= seconds_left else None

    def open(self, decision: OpenTrial, proposal: Proposal | None) -> Opened:
        if (parent := decision.parent) is None:
            return super().open(decision, proposal)
        step = decision.start_step
        params = self._explorer.explore(decision.trial, parent, step, self._params[parent])
        return Opened(decision.trial, params, decision.stop_step, "clone", parent, step)

    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        if self._steps_left() < self._population.next_stop(0, 0):
            return "limits.steps"
        if self._is_short_of_money():
            return "limits.cost"
        return None if self._population.idle_members else "scheduler.population"

    def _is_short_of_money(self) -> bool:
        return self._cost_left() < self._population.next_stop(0, 0) * self._cost_budget.step_cost()

    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        return 0 if self.closed_by(seconds_left) else self._population.idle_members
