"""What a league adds to a population's search: opponents, matches and ratings."""

from collections.abc import Mapping

from rungway.search.events import Played
from rungway.search.population.explorer import Explorer
from rungway.search.population.league.scheduler import LeagueScheduler
from rungway.search.population.search import PopulationSearch
from rungway.search.samplers.proposer import Proposer
from rungway.search.search import OpponentPool, Point
from rungway.spec.experiment import Limits
from rungway.wire import Metrics

# An exploiter is narrow by design, so its rating goes by a name that no leaderboard ranks.
_NAMES = {"main": "rating", "exploiter": "exploiter_rating"}


class LeagueSearch(PopulationSearch):
    """A result's event holds its rating as it was on arrival, so folding events fits nothing."""

    def __init__(
        self, league: LeagueScheduler, explorer: Explorer, proposer: Proposer, limits: Limits
    ) -> None:
        super().__init__(league, explorer, proposer, limits)
        self.league = league

    def opponents(self, trial: int) -> list[OpponentPool]:
        return [
            OpponentPool(point, self._params[point[0]], share)
            for point, share in self.league.lineups[trial].items()
        ]

    def note_matches(self, played: Played) -> None:
        self.league.annals.note(played)

    def appraise(self, trial: int, step: int) -> Mapping[Point, Metrics]:
        from rungway.search.population.league.ratings import fit  # It loads NumPy.

        annals, point = self.league.annals, (trial, step)
        snapshots = annals.snapshots | {point: annals.upcoming(point, self.league.role(trial))}
        return {
            each: {_NAMES[snapshots[each].role]: rating.value, "rating_error": rating.error}
            for each, rating in fit(snapshots).items()
        }
