"""Whom a member plays: prioritised fictitious self-play, as in AlphaStar (Vinyals et al.)."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence

from rungway.search.population.league.match_history import MatchHistory
from rungway.search.search import Point
from rungway.wire import Role

_DRAWS = 12
_DRAWS_AMONG_THE_NEWEST = 4
_EVEN_SHARE = 0.15  # So that an opponent that it once beat is met again, and not forgotten.
_MEMORY, _FADING = 6, 0.5


def win_rate(annals: MatchHistory, trial: int, opponent: Point) -> float:
    """By its line's own games, the latest counting most. Ratings would miss a cycle of counters."""
    points, games = 0.5, 1.0
    for age, own in enumerate(itertools.islice(annals.ancestry(trial), _MEMORY)):
        score = annals.score(own, opponent)
        points += _FADING**age * score.points
        games += _FADING**age * score.games
    return points / games


def choose(
    annals: MatchHistory,
    trial: int,
    role: Role,
    pool: Sequence[Point],
    newest: int,
    generator: random.Random,
) -> dict[Point, float]:
    """Opponents, each with its share of the games. The `newest` of the pool are today's members."""
    mains = [point for point in pool if annals.snapshots[point].role == "main"]
    current = [point for point in mains if point in pool[-newest:]] or mains[-1:] or pool
    if not pool:
        return {}
    if role == "exploiter":
        drawn = generator.choices(current, k=_DRAWS)
    else:
        hardness = [(1 - win_rate(annals, trial, point)) ** 2 for point in pool]
        scale = (1 - _EVEN_SHARE) / sum(hardness)
        weights = [scale * each + _EVEN_SHARE / len(pool) for each in hardness]
        drawn = generator.choices(current, k=_DRAWS_AMONG_THE_NEWEST)
        drawn += generator.choices(pool, weights, k=_DRAWS - len(drawn))
    return {point: count / _DRAWS for point, count in sorted(Counter(drawn).items())}
