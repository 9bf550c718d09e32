"""`finals`: a last phase that trains the best configurations again under new seeds.

It is successive halving over seeds. The winner then trains alone, for an unbiased estimate.
"""

import dataclasses
import math
from collections.abc import Iterator

from rungway.search.budget.cost import COST_MARGIN
from rungway.search.budget.limited_search import TIME_MARGIN, LimitedSearch
from rungway.search.events import Event, Opened, Recalled, Result, Stopped, Suggested
from rungway.search.ranking.finalists import (
    FINAL,
    HOLDOUT,
    Finalist,
    Run,
    configuration_key,
    rank_finalists,
)
from rungway.search.ranking.ordering import is_feasible
from rungway.search.samplers.proposer import Proposal
from rungway.search.schedulers.base import Move
from rungway.search.search import Decision, OpenTrial, Search, SearchStatus
from rungway.search.setup import Setup
from rungway.spec.experiment import Limits

_HOLDOUT_SHARE = 1 / 4
_LARGEST_SHARE = 1 / 2  # of `limits.time` and `limits.cost`, that is held back for the finals


def round_sizes(trainings: int, candidates: int) -> list[int]:
    """Return how many finalists train in each round. The trainings left over are the holdout."""
    left = trainings - max(1, int(trainings * _HOLDOUT_SHARE))
    size = min(candidates, left)
    while size > 2 and sum(n for n in (size >> s for s in range(size)) if n > 1) > left:
        size -= 1
    sizes: list[int] = []
    while 2 <= size <= left:
        sizes.append(size)
        left, size = left - size, max(size // 2, 2)
    return sizes


class FinalsSearch(Search):
    """Holds part of the limits back from the `inner` search, and spends it once that is over.

    The inner search does not see the finals' trials, and numbers its own without gaps.
    """

    def __init__(self, inner: LimitedSearch, setup: Setup, limits: Limits, trainings: int) -> None:
        self.proposer = inner.proposer
        self.opened = 0
        self.underway = {}
        self._inner, self._setup, self._limits, self._trainings = inner, setup, limits, trainings
        self._own_numbers: list[int] = []
        self._inner_numbers: dict[int, int] = {}
        self._training: dict[int, Opened] = {}
        self._runs: dict[int, Run] = {}  # the trials that ended, if they trained in full
        self._current: list[int] = []  # the trials of the latest finals
        self._entered: set[str] = set()  # the configurations that were trained again
        self._has_new_candidate = False
        self._planned = 0  # the trainings of these finals, once they have begun
        self._most_at_once = 1
        self._spent = self._spent_on_finals = 0.0
        self._costs: dict[int, float] = {}
        self._leader: tuple[tuple[int, float], Result] | None = None
        self._hold_back()

    @property
    def status(self) -> SearchStatus:
        return self._inner.status

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled | Suggested):
            self._inner.observe(event)
            return
        if isinstance(event, Opened):
            self._open(event)
        if isinstance(event, Result):
            del self.underway[event.trial]
            self._record(event)
        elif not isinstance(event, Stopped):
            self.underway[event.trial] = event.stop_step
            self._most_at_once = max(self._most_at_once, len(self.underway))
        if event.trial in self._inner_numbers:
            self._inner.observe(dataclasses.replace(event, trial=self._inner_numbers[event.trial]))
        self._hold_back()

    def _open(self, event: Opened) -> None:
        if event.origin not in (FINAL, HOLDOUT):
            self._inner_numbers[event.trial] = len(self._own_numbers)
            self._own_numbers.append(event.trial)
        else:
            if self._has_new_candidate:
                self._planned, self._current = self._affordable_trainings(), []
                self._has_new_candidate = False
            self._current.append(event.trial)
            self._entered.add(configuration_key(event.params))
        self.opened += 1
        self._training[event.trial] = event

    def _record(self, result: Result) -> None:
        is_final = result.trial not in self._inner_numbers
        self._spent += result.cost - self._costs.get(result.trial, 0)
        self._spent_on_finals += result.cost * is_final
        self._costs[result.trial] = result.cost
        key = self._setup.ordering.key(result.metrics) if result.is_valid else math.inf
        if is_feasible(key) and not (self._leader and self._leader[0] < (-result.step, key)):
            self._leader = (-result.step, key), result
        if result.outcome == "reached":
            return
        opened = self._training.pop(result.trial)
        if result.outcome != "failed" and (is_final or is_feasible(key)):
            score = float(key) if is_feasible(key) else math.inf
            self._runs[result.trial] = Run(result.trial, opened.params, opened.origin, score)
            self._has_new_candidate |= not is_final

    # The limits

    @property
    def _finals_trials(self) -> int:
        return self.opened - len(self._own_numbers)

    def _leaders_training(self) -> tuple[float, float]:
        """Estimate the seconds and the cost of a full training, from the leading trial."""
        if not self._leader:
            return 0, 0
        result, steps = self._leader[1], self._setup.max_steps
        return steps * (result.step_seconds or 0), steps * result.cost / max(result.step, 1)

    def _hold_back(self) -> None:
        trials = self._finals_trials + self._trainings
        cost = self._trainings * self._leaders_training()[1] * COST_MARGIN
        cost = min(cost, _LARGEST_SHARE * (self._limits.cost or 0)) + self._spent_on_finals
        self._inner.hold_back(trials, trials * self._setup.max_steps, cost)

    def _for_inner(self, seconds_left: float) -> float:
        """Return the time that is left after the finals have had theirs."""
        if not self._limits.time:
            return seconds_left
        sizes = round_sizes(self._trainings, self._trainings)
        sizes.append(self._trainings - sum(sizes))
        in_turn = sum(math.ceil(size / self._most_at_once) for size in sizes)
        needed = in_turn * self._leaders_training()[0] * TIME_MARGIN
        return seconds_left - min(needed, _LARGEST_SHARE * self._limits.time)

    def _affordable_trainings(self) -> int:
        """Return how many trainings the limits on trials and steps leave for new finals."""
        limits, steps, most = self._limits, self._setup.max_steps, self._trainings
        if limits.trials:
            most = min(most, limits.trials - self.opened)
        if limits.steps:
            most = min(most, (limits.steps - self._inner.steps) // steps - self._finals_trials)
        return most

    def _can_finish(self, seconds_left: float) -> bool:
        """Return whether one more training can end within the limits on time and cost."""
        seconds, cost = self._leaders_training()
        money = (self._limits.cost or math.inf) - self._spent - cost * len(self.underway)
        return seconds <= seconds_left and cost <= money

    # Decisions

    def _owed(self) -> list[Proposal]:
        """Return the trials of the finals that could open now."""
        is_new = self._has_new_candidate
        done, affordable = [] if is_new else self._current, self._affordable_trainings()
        planned = affordable if is_new else self._planned
        if self._inner.underway or len(done) >= planned or affordable <= 0:
            return []
        first = done[0] if done else self.opened
        candidates = [each for each in self._ranked(before=first) if each.mean < math.inf]
        if not candidates:
            return []
        start = 0
        sizes = round_sizes(planned, len(candidates))
        for size in (*sizes, planned - sum(sizes)):
            if len(done) < start + size:
                break
            start += size
        if start == len(done) and self.underway:
            return []  # A round needs all the results of the one before.
        if start:
            ranked = self._ranked(before=done[start] if start < len(done) else self.opened)
            candidates = [
                each for each in ranked if configuration_key(each.params) in self._entered
            ]
        if start < sum(sizes):
            owed = [Proposal(each.params, FINAL) for each in candidates[:size]]
        else:
            owed = [Proposal(candidates[0].params, HOLDOUT)] * size
        return owed[len(done) - start :][:affordable]

    def _ranked(self, before: int) -> list[Finalist]:
        """Rank the configurations by their trials below a number, earlier holdouts included."""
        runs = [run for run in self._runs.values() if run.trial < before]
        return rank_finalists([*runs, Run(before, {}, FINAL, None)])

    @property
    def _is_in_finals(self) -> bool:
        has_begun = bool(self._current) and not self._has_new_candidate
        return has_begun and not self._inner.underway and bool(self.underway or self._owed())

    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        if not self._is_in_finals:
            decision = self._inner.decide(self._for_inner(seconds_left))
            if isinstance(decision, OpenTrial):
                return dataclasses.replace(decision, trial=self.opened)
            if decision:
                return self._renumbered(decision)
        if self._owed() and self._can_finish(seconds_left):
            return OpenTrial(self.opened, self._setup.max_steps, needs_proposal=False)
        return None

    def _renumbered(self, move: Move) -> Move:
        return dataclasses.replace(move, trial=self._own_numbers[move.trial])

    def open(self, decision: OpenTrial, proposal: Proposal | None) -> Opened:
        return super().open(decision, proposal if decision.needs_proposal else self._owed()[0])

    def verdict(self, result: Result) -> Move | None:
        if result.trial not in self._inner_numbers:
            return None
        move = self._inner.verdict(
            dataclasses.replace(result, trial=self._inner_numbers[result.trial])
        )
        return move and self._renumbered(move)

    def first_stop(self, start_step: int) -> int:
        return self._inner.first_stop(start_step)

    def standings(self) -> Iterator[tuple[int, str | None]]:
        return ((self._own_numbers[trial], text) for trial, text in self._inner.standings())

    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        return self._inner.closed_by(self._for_inner(seconds_left))

    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        room = self._inner.room_for_trials(self._for_inner(seconds_left))
        return len(self._owed()) if self._is_in_finals or not room else room

    def exhaust_space(self) -> None:
        self._inner.exhaust_space()
