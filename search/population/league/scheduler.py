"""PBT among main agents, exploiters beside them, and the snapshots that they all play."""

from collections import Counter
from functools import reduce

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.population.league.match_history import MatchHistory, Score
from rungway.search.population.league.matchmaking import choose
from rungway.search.population.scheduler import Population
from rungway.search.search import Point
from rungway.search.seeds import derive_generator, derive_seed
from rungway.search.setup import Setup
from rungway.spec.methods import LeagueSpec
from rungway.wire import Role

_EXPLOITED = 0.7  # the share of the points at which an exploiter has made its case
_EXPLOITER_INTERVALS = 4
_NO_MATCH = (
    "trial {trial} had opponents, and reported no match by step {step}, so it cannot be rated. "
    "Play trial.opponent(), and call trial.report_match(opponent, wins=..., losses=...)"
)


class LeagueScheduler(Population):
    def __init__(self, setup: Setup, options: LeagueSpec) -> None:
        super().__init__(setup, options, apart=options.exploiters)
        self.annals = MatchHistory()
        self.lineups: dict[int, dict[Point, float]] = {}
        """The opponents of each trial that is underway, with their shares."""
        self._pool: list[Point] = []  # oldest first
        self._most_kept, self._newest = options.snapshots, options.population
        self._intervals: Counter[int] = Counter()
        self._clones: set[int] = set()
        self._has_played = False

    def role(self, trial: int) -> Role:
        return "main" if self.competes(trial) else "exploiter"

    @property
    def donors(self) -> set[Point]:
        return super().donors.union(self._pool, *self.lineups.values())

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Result):
            self._freeze(event)  # First, as a trial that completes gives up its seat.
        elif isinstance(event, Stopped) and not self.competes(event.trial):
            self._choose_successor(event.trial)
        super().observe(event)
        if isinstance(event, Opened) and event.parent is not None:
            self.annals.heads[event.trial] = event.parent, event.start_step
            self._clones.add(event.trial)
        if isinstance(event, Opened | Promoted):
            luck = derive_generator(self.setup.seed, f"opponents/{event.stop_step}", event.trial)
            self.lineups[event.trial] = choose(
                self.annals, event.trial, self.role(event.trial), self._pool, self._newest, luck
            )

    def _freeze(self, result: Result) -> None:
        point, had_opponents = (result.trial, result.step), bool(self.lineups.pop(result.trial))
        if not result.is_valid or point in self.annals.snapshots:
            return self.annals.discard_pending(result.trial)
        self._has_played |= bool(self.annals.add(point, self.role(result.trial)).scores)
        self._intervals[result.trial] += 1
        if had_opponents and not self._has_played:
            self.fault = _NO_MATCH.format(trial=result.trial, step=result.step)
        if result.is_saved:
            self._pool.append(point)
        if len(self._pool) > self._most_kept:
            # Beside the newest, those with the lowest tickets stay: an even sample of all history.
            older = self._pool[: -self._newest]
            self._pool.remove(max(older, key=lambda each: derive_seed(self.setup.seed, str(each))))
        return None

    def _choose_successor(self, exploiter: int) -> None:
        """A clone has the main agents' blind spots, and a newcomer lacks their skill.

        So the kind that has just found a weakness goes again, and else the other.
        """
        is_newcomer = exploiter not in self._clones
        has_won = self._share_of_points(exploiter) >= _EXPLOITED
        self._seat_of[exploiter].starts_afresh = is_newcomer == has_won

    def _share_of_points(self, trial: int) -> float:
        latest = self.annals.snapshots[self.annals.heads[trial]]
        total = reduce(Score.plus, latest.scores.values(), Score())
        return total.points / max(total.games, 1)

    def can_judge(self, trial: int, step: int) -> bool:
        snapshot = self.annals.snapshots.get((trial, step))
        return bool(snapshot and snapshot.scores)

    def reason_to_retire(self, trial: int) -> str | None:
        if self.competes(trial):
            return None
        share = self._share_of_points(trial)
        if share < _EXPLOITED and self._intervals[trial] < _EXPLOITER_INTERVALS:
            return None
        how = "found a weakness" if share >= _EXPLOITED else "found no weakness in time"
        return f"this exploiter {how}: it took {share:.0%} of the points from the main agents"
