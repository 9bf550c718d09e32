"""What a league adds to a population's search: opponents, matches and ratings."""

from collections.abc import Mapping

from rungway.search.events import Played
from rungway.search.evolving import EvolvingSearch
from rungway.search.explorers.base import Explorer
from rungway.search.league.scheduler import League
from rungway.search.proposer import Proposer
from rungway.search.search import Opposition, Point
from rungway.spec.experiment import Limits
from rungway.wire import Metrics

# An exploiter is narrow by design, so its rating goes by a name that no leaderboard ranks.
_NAMES = {"main": "rating", "exploiter": "exploiter_rating"}


class LeagueSearch(EvolvingSearch):
    """A result's event holds its rating as it was on arrival, so folding events fits nothing."""

    def __init__(
        self, league: League, explorer: Explorer, proposer: Proposer, limits: Limits
    ) -> None:
        super().__init__(league, explorer, proposer, limits)
        self.league = league

    def opponents(self, trial: int) -> list[Opposition]:
        return [
            Opposition(point, self._params[point[0]], share)
            for point, share in self.league.lineups[trial].items()
        ]

    def note_matches(self, played: Played) -> None:
        self.league.annals.note(played)

    def appraise(self, trial: int, step: int) -> Mapping[Point, Metrics]:
        from rungway.search.league.ratings import fit  # It loads NumPy.

        annals, point = self.league.annals, (trial, step)
        snapshots = annals.snapshots | {point: annals.upcoming(point, self.league.role(trial))}
        return {
            each: {_NAMES[snapshots[each].role]: rating.value, "rating_error": rating.error}
            for each, rating in fit(snapshots).items()
        }
