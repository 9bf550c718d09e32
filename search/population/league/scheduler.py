"""The league scheduler: PBT among the main agents, with exploiters and a pool of snapshots."""

from collections import Counter
from functools import reduce

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.population.league.match_history import MatchHistory, MatchScore
from rungway.search.population.league.matchmaking import choose_opponents
from rungway.search.population.scheduler import PopulationScheduler
from rungway.search.search import TrialStep
from rungway.search.seeds import derive_generator, derive_seed
from rungway.search.setup import Setup
from rungway.spec.methods import LeagueSpec
from rungway.wire import Role

_EXPLOITER_TARGET = 0.7  # With this share of the points, an exploiter has found a weakness.
_EXPLOITER_INTERVALS = 4  # An exploiter is replaced after this many intervals at most.
_NO_MATCH = (
    "trial {trial} had opponents, and reported no match by step {step}, so it cannot be rated. "
    "Play trial.opponent(), and call trial.report_match(opponent, wins=..., losses=...)"
)


class LeagueScheduler(PopulationScheduler):
    """Adds a snapshot for each result, and draws the opponents of each job.

    Exploiters play only the main agents. They are not ranked, but are replaced once they find a
    weakness or run out of intervals.
    """

    def __init__(self, setup: Setup, options: LeagueSpec) -> None:
        super().__init__(setup, options, noncompeting=options.exploiters)
        self.match_history = MatchHistory()
        self.opponents: dict[int, dict[TrialStep, float]] = {}
        """The opponents of each trial that is underway, with their shares of its games."""
        self._pool: list[TrialStep] = []  # oldest first
        self._pool_size, self._newest = options.snapshots, options.population
        self._intervals: Counter[int] = Counter()
        self._clones: set[int] = set()
        self._has_played = False

    def role(self, trial: int) -> Role:
        return "main" if self.competes(trial) else "exploiter"

    @property
    def donors(self) -> set[TrialStep]:
        return super().donors.union(self._pool, *self.opponents.values())

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Result):
            self._add_snapshot(event)  # First, as a completed trial leaves the population.
        elif isinstance(event, Stopped) and not self.competes(event.trial):
            self._choose_successor(event.trial)
        super().observe(event)
        if isinstance(event, Opened) and event.parent is not None:
            self.match_history.latest[event.trial] = event.parent, event.start_step
            self._clones.add(event.trial)
        if isinstance(event, Opened | Promoted):
            self.opponents[event.trial] = self._draw_opponents(event.trial, event.stop_step)

    def _draw_opponents(self, trial: int, stop_step: int) -> dict[TrialStep, float]:
        generator = derive_generator(self.setup.seed, f"opponents/{stop_step}", trial)
        role = self.role(trial)
        return choose_opponents(
            self.match_history, trial, role, self._pool, self._newest, generator
        )

    def _add_snapshot(self, result: Result) -> None:
        snapshot_id, had_opponents = (
            (result.trial, result.step),
            bool(self.opponents.pop(result.trial)),
        )
        if not result.is_valid or snapshot_id in self.match_history.snapshots:
            return self.match_history.discard_pending(result.trial)
        self._has_played |= bool(
            self.match_history.add(snapshot_id, self.role(result.trial)).scores
        )
        self._intervals[result.trial] += 1
        if had_opponents and not self._has_played:
            self.fault = _NO_MATCH.format(trial=result.trial, step=result.step)
        if result.is_saved:
            self._pool.append(snapshot_id)
        if len(self._pool) > self._pool_size:
            # Evicting the highest hash leaves a uniform sample of all the older snapshots.
            older = self._pool[: -self._newest]
            self._pool.remove(max(older, key=lambda each: derive_seed(self.setup.seed, str(each))))
        return None

    def _choose_successor(self, exploiter: int) -> None:
        """Decide whether a retiring exploiter is followed by a clone or by a new configuration.

        A clone shares the main agents' blind spots, and a new agent lacks their skill. So the same
        kind follows an exploiter that found a weakness, and the other kind follows one that did
        not.
        """
        is_fresh = exploiter not in self._clones
        has_won = self._share_of_points(exploiter) >= _EXPLOITER_TARGET
        self._member_of[exploiter].starts_afresh = is_fresh == has_won

    def _share_of_points(self, trial: int) -> float:
        latest = self.match_history.snapshots[self.match_history.latest[trial]]
        total = reduce(MatchScore.plus, latest.scores.values(), MatchScore())
        return total.points / max(total.games, 1)

    def can_compare(self, trial: int, step: int) -> bool:
        snapshot = self.match_history.snapshots.get((trial, step))
        return bool(snapshot and snapshot.scores)

    def reason_to_retire(self, trial: int) -> str | None:
        if self.competes(trial):
            return None
        share = self._share_of_points(trial)
        if share < _EXPLOITER_TARGET and self._intervals[trial] < _EXPLOITER_INTERVALS:
            return None
        how = "found a weakness" if share >= _EXPLOITER_TARGET else "found no weakness in time"
        return f"this exploiter {how}: it took {share:.0%} of the points from the main agents"
