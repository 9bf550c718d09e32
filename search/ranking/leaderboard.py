"""The order of a leaderboard under several objectives, or under a question that is put to it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from rungway.common.goals import Goals
from rungway.wire import Value


def arrange(
    goals: Goals, results: Iterable[tuple[int, Mapping[str, Value]]], prefer: str | None = None
) -> Iterator[tuple[int, int | None]]:
    """Takes steps and metrics, the furthest first. Yields each one's index, with its front from 1.

    At one step they go by front, and then by the objectives in turn. With `prefer` they go by that
    metric; under a tolerance, only those within it do, and they come first.
    """
    _, *others = goals.objectives
    prefer = prefer or ((*others, "cost")[0] if goals.tolerance else None)
    edge = None
    for _, group in itertools.groupby(enumerate(results), key=lambda each: each[1][0]):
        metrics = {at: own for at, (_, own) in group}
        points = {at: goals.point(own) for at, own in metrics.items()}
        front: dict[int, int] = {}
        if others:
            from rungway.search.ranking.pareto import fronts  # It loads NumPy.

            front = dict(zip(points, (fronts(list(points.values())) + 1).tolist(), strict=True))
        if edge is None and goals.tolerance:
            edge = goals.tolerance.edge(min(points.values())[0])
        keys = {}
        for at, point in points.items():
            if prefer is None:
                keys[at] = (front.get(at, 0), 0.0, point)
            elif edge is None or point[0] <= edge:
                keys[at] = (0, goals.score(prefer, metrics[at]), point)
            else:
                keys[at] = (1, 0.0, point)
        yield from ((at, front.get(at)) for at in sorted(keys, key=keys.__getitem__))
