"""Orders a leaderboard under several objectives, a tolerance or a preferred metric."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from rungway.common.goals import Goals
from rungway.wire import Value


def leaderboard_order(
    goals: Goals, results: Iterable[tuple[int, Mapping[str, Value]]], prefer: str | None = None
) -> Iterator[tuple[int, int | None]]:
    """Yield the index of each result in leaderboard order, with its Pareto front.

    `results` are (step, metrics) pairs, highest step first. Fronts count from 1, and are None under
    one objective.

    Results at the same step are sorted by front, and then by each objective in turn. With `prefer`,
    they are sorted by that metric instead. Under a tolerance, the results within it come first,
    sorted by `prefer`, and the rest follow by their objectives.
    """
    _, *others = goals.objectives
    prefer = prefer or ((*others, "cost")[0] if goals.tolerance else None)
    threshold = None
    for _, group in itertools.groupby(enumerate(results), key=lambda each: each[1][0]):
        metrics = {at: values for at, (_, values) in group}
        points = {at: goals.point(values) for at, values in metrics.items()}
        front: dict[int, int] = {}
        if others:
            from rungway.search.ranking.pareto import fronts  # It loads NumPy.

            front = dict(zip(points, (fronts(list(points.values())) + 1).tolist(), strict=True))
        if threshold is None and goals.tolerance:
            threshold = goals.tolerance.edge(min(points.values())[0])
        keys = {}
        for at, point in points.items():
            if prefer is None:
                keys[at] = (front.get(at, 0), 0.0, point)
            elif threshold is None or point[0] <= threshold:
                keys[at] = (0, goals.score(prefer, metrics[at]), point)
            else:
                keys[at] = (1, 0.0, point)
        yield from ((at, front.get(at)) for at in sorted(keys, key=keys.__getitem__))
