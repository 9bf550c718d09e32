"""Matchmaking by prioritised fictitious self-play (PFSP), as in AlphaStar (Vinyals et al.)."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence

from rungway.search.population.league.match_history import MatchHistory
from rungway.search.search import TrialStep
from rungway.wire import Role

_DRAWS = 12
_DRAWS_AMONG_THE_NEWEST = 4
_UNIFORM_SHARE = 0.15  # Beaten opponents still come up, so that the agent does not forget them.
_RECENT_SNAPSHOTS, _DECAY = 6, 0.5


def win_rate(history: MatchHistory, trial: int, opponent: TrialStep) -> float:
    """Estimate the trial's win rate from its own and its ancestors' games, favouring recent ones.

    Ratings would not do, because they cannot show a cycle such as rock, paper, scissors.
    """
    points, games = 0.5, 1.0
    for age, own in enumerate(itertools.islice(history.ancestry(trial), _RECENT_SNAPSHOTS)):
        score = history.score(own, opponent)
        points += _DECAY**age * score.points
        games += _DECAY**age * score.games
    return points / games


def choose_opponents(
    history: MatchHistory,
    trial: int,
    role: Role,
    pool: Sequence[TrialStep],
    newest: int,
    generator: random.Random,
) -> dict[TrialStep, float]:
    """Draw a trial's opponents from `pool`, and return each one's share of the games.

    The last `newest` snapshots of the pool stand for the current members. An exploiter plays only
    the main agents among those. A main agent plays them too, but mostly the snapshots that it loses
    to.
    """
    mains = [snapshot_id for snapshot_id in pool if history.snapshots[snapshot_id].role == "main"]
    current = (
        [snapshot_id for snapshot_id in mains if snapshot_id in pool[-newest:]]
        or mains[-1:]
        or pool
    )
    if not pool:
        return {}
    if role == "exploiter":
        drawn = generator.choices(current, k=_DRAWS)
    else:
        hardness = [(1 - win_rate(history, trial, snapshot_id)) ** 2 for snapshot_id in pool]
        scale = (1 - _UNIFORM_SHARE) / sum(hardness)
        weights = [scale * each + _UNIFORM_SHARE / len(pool) for each in hardness]
        drawn = generator.choices(current, k=_DRAWS_AMONG_THE_NEWEST)
        drawn += generator.choices(pool, weights, k=_DRAWS - len(drawn))
    return {snapshot_id: count / _DRAWS for snapshot_id, count in sorted(Counter(drawn).items())}
