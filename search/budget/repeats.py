"""`repeats`: each configuration is several trials, which move together and count by their mean."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from rungway.search.events import Event, Opened, Promoted, Recalled, Result, Stopped, Suggested
from rungway.search.samplers.proposer import Proposal
from rungway.search.schedulers.base import Move
from rungway.search.search import Decision, OpenTrial, Search, SearchStatus
from rungway.wire import Metrics, Params, to_value


@dataclass
class _Group:
    """The trials of one configuration."""

    params: Params
    stop_step: int | None  # set until all its trials have got there
    reason: str | None = None  # set once its trials are to stop
    results: dict[int, Result] = field(default_factory=dict)  # the latest of each trial
    waiting: set[int] = field(default_factory=set)
    owed: set[int] = field(default_factory=set)  # yet to follow the first one's move


def configuration_of(trial: int, repeats: int) -> int:
    """Return the number of the configuration that a trial repeats."""
    return trial // repeats


def trials_of(configuration: int, repeats: int) -> range:
    """Return the numbers of a configuration's trials."""
    return range(configuration * repeats, (configuration + 1) * repeats)


def mean_metrics(samples: list[Metrics]) -> Metrics:
    """Average the metrics that every sample has."""
    shared = [name for name in samples[0] if all(name in sample for sample in samples)]
    return {n: to_value(sum(float(s[n]) / len(samples) for s in samples)) for n in shared}


class RepeatedSearch(Search):
    """Runs each configuration as several trials. The `inner` search sees only configurations."""

    def __init__(self, inner: Search, repeats: int) -> None:
        self.proposer = inner.proposer
        self.opened = 0
        self.underway = {}
        self._inner = inner
        self._repeats = repeats
        self._groups: dict[int, _Group] = {}
        self._owing: dict[int, _Group] = {}
        self._most_at_once = 1
        self._merged: Result | None = None  # if the last event completed a group's job

    @property
    def status(self) -> SearchStatus:
        return self._inner.status

    def _members(self, number: int) -> range:
        return trials_of(number, self._repeats)

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled | Suggested):
            self._inner.observe(event)
            return
        number, self._merged = configuration_of(event.trial, self._repeats), None
        if isinstance(event, Opened):
            self.opened += 1
            if number not in self._groups:
                owed = set(self._members(number))
                self._groups[number] = _Group(event.params, event.stop_step, owed=owed)
                self._inner.observe(dataclasses.replace(event, trial=number))
        group = self._groups[number]
        if isinstance(event, Result):
            self._record(event, number, group)
        else:
            self._follow(event, number, group)
        if group.owed:
            self._owing[number] = group
        else:
            self._owing.pop(number, None)

    def _follow(self, move: Opened | Move, number: int, group: _Group) -> None:
        if move.trial not in group.owed:  # It is the first, and so the group's own move.
            self._inner.observe(dataclasses.replace(move, trial=number))
            group.owed = set(group.waiting)
            if isinstance(move, Stopped):
                group.reason = move.reason
            else:
                group.stop_step = move.stop_step
        group.owed.remove(move.trial)
        group.waiting.discard(move.trial)
        if not isinstance(move, Stopped):
            self.underway[move.trial] = move.stop_step
            self._most_at_once = max(self._most_at_once, len(self.underway))

    def _record(self, result: Result, number: int, group: _Group) -> None:
        del self.underway[result.trial]
        group.results[result.trial] = result
        if result.outcome == "reached":
            group.waiting.add(result.trial)
        if group.owed or any(trial in self.underway for trial in self._members(number)):
            return
        self._merged = self._merge(number, group)
        self._inner.observe(self._merged)
        group.stop_step = None
        if failed := next((r for r in group.results.values() if not r.is_valid), None):
            group.reason = f"its repeat, trial {failed.trial}, {failed.outcome}"
            group.owed = set(group.waiting)

    def _merge(self, number: int, group: _Group) -> Result:
        results = [group.results[trial] for trial in self._members(number)]
        step = math.ceil(statistics.mean(result.step for result in results))
        cost = sum(result.cost for result in results)
        if failed := next((result for result in results if not result.is_valid), None):
            is_too_large = any(result.is_too_large for result in results)
            return Result(number, step, failed.outcome, {}, cost=cost, is_too_large=is_too_large)
        timings = [result.step_seconds for result in results if result.step_seconds is not None]
        turns = math.ceil(self._repeats / self._most_at_once)
        return Result(
            number,
            group.stop_step or step if group.waiting else step,
            "reached" if group.waiting else "completed",
            mean_metrics([result.metrics for result in results]),
            max(timings) * turns if timings else None,
            cost=cost,
            overrun=max(result.overrun for result in results),
        )

    def owed_decision(self) -> Decision | None:
        for group in self._owing.values():
            trial = min(group.owed)
            if group.stop_step is None:
                return Stopped(trial, group.reason or "")
            if trial == self.opened:
                return OpenTrial(trial, group.stop_step, needs_proposal=False)
            return Promoted(trial, group.stop_step)
        return None

    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        if owed := self.owed_decision():
            return owed
        decision = self._inner.decide(seconds_left)
        if isinstance(decision, OpenTrial):
            return OpenTrial(self.opened, decision.stop_step)
        return decision and self._for_member(decision)

    def _for_member(self, move: Move, preferred: int = -1) -> Move:
        waiting = self._groups[move.trial].waiting
        return dataclasses.replace(move, trial=preferred if preferred in waiting else min(waiting))

    def open(self, decision: OpenTrial, proposal: Proposal | None) -> Opened:
        if not decision.needs_proposal:
            group = self._groups[configuration_of(decision.trial, self._repeats)]
            proposal = Proposal(group.params, "repeat")
        return super().open(decision, proposal)

    def verdict(self, result: Result) -> Move | None:
        verdict = self._inner.verdict(self._merged) if self._merged else None
        return verdict and self._for_member(verdict, preferred=result.trial)

    def first_stop(self, start_step: int) -> int:
        return self._inner.first_stop(start_step)

    def standings(self) -> Iterator[tuple[int, str | None]]:
        standings = dict(self._inner.standings())
        for number, group in self._groups.items():
            yield from ((trial, group.reason or standings.get(number)) for trial in group.waiting)

    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        return self._inner.closed_by(seconds_left)

    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        owed = sum(len(group.owed) for group in self._owing.values())
        return self._inner.room_for_trials(seconds_left) * self._repeats + owed

    def exhaust_space(self) -> None:
        self._inner.exhaust_space()
