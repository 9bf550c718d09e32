"""The league search: a PBT search with opponents, matches and ratings."""

from collections.abc import Callable, Mapping, Sequence

from rungway.search.events import Played
from rungway.search.population.explorer import Explorer
from rungway.search.population.league.match_history import SnapshotRecord
from rungway.search.population.league.scheduler import LeagueScheduler
from rungway.search.population.search import PopulationSearch
from rungway.search.samplers.proposer import Proposer
from rungway.search.search import TrialStep, WeightedOpponent
from rungway.spec.experiment import Limits
from rungway.wire import Metrics

# An exploiter is a specialist, so its rating is a separate metric that no leaderboard ranks.
_RATING_METRICS = {"main": "rating", "exploiter": "exploiter_rating"}


class LeagueSearch(PopulationSearch):
    """Gives each job its opponents, and derives ratings from the reported matches.

    A `Result` event stores the rating as it was on arrival, so replaying events needs no fit.
    """

    def __init__(
        self, league: LeagueScheduler, explorer: Explorer, proposer: Proposer, limits: Limits
    ) -> None:
        super().__init__(league, explorer, proposer, limits)
        self.league = league
        self._derived: tuple[object, dict[TrialStep, Metrics]] = None, {}

    def opponents(self, trial: int) -> list[WeightedOpponent]:
        return [
            WeightedOpponent(snapshot_id, self._params[snapshot_id[0]], share)
            for snapshot_id, share in self.league.opponents[trial].items()
        ]

    def observe_matches(self, played: Played) -> None:
        self.league.match_history.observe(played)

    def derive_ahead(self, trial: int, step: int, played: Sequence[Played]) -> Callable[[], None]:
        history = self.league.match_history
        record = history.preview((trial, step), self.league.role(trial), played)
        snapshots = history.snapshots | {(trial, step): record}

        def derive() -> None:
            # Snapshots are only ever added, so their number tells which they are.
            self._derived = (len(snapshots), trial, step, record), _ratings_of(snapshots)

        return derive

    def derive_metrics(self, trial: int, step: int) -> Mapping[TrialStep, Metrics]:
        history = self.league.match_history
        record = history.preview((trial, step), self.league.role(trial))
        count = len(history.snapshots.keys() | {(trial, step)})
        if self._derived[0] != (count, trial, step, record):
            self.derive_ahead(trial, step, ())()
        return self._derived[1]


def _ratings_of(snapshots: Mapping[TrialStep, SnapshotRecord]) -> dict[TrialStep, Metrics]:
    from rungway.search.population.league.ratings import fit  # It loads NumPy.

    return {
        each: {_RATING_METRICS[snapshots[each].role]: rating.value, "rating_error": rating.error}
        for each, rating in fit(snapshots).items()
    }
