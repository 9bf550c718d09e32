"""Says when a leaderboard's first entry cannot be told apart from the next."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.search.ranking.finalists import Finalist, pooled_deviation, seed_deviation
from rungway.service.store.lineage import Execute
from rungway.service.store.tables import results

_STANDARD_ERRORS = 2
_LAST_VALUES = 12


def curve_noise(curves: Iterable[Sequence[float]]) -> float:
    """Estimate the standard deviation of the noise on some curves, from how they zigzag.

    Independent noise of variance v gives successive second differences a covariance of -4v. Those
    of a smooth curve have a positive one, so it counts as free of noise however it bends.
    """
    products = []
    for curve in curves:
        slopes = [after - before for before, after in itertools.pairwise(curve)]
        bends = [after - before for before, after in itertools.pairwise(slopes)]
        own = [one * other for one, other in itertools.pairwise(bends)]
        products += [max(-sum(own), 0) / len(own)] if own else []
    return math.sqrt(sum(products) / len(products) / 4) if products else 0


def _last_values(execute: Execute, id: str, standing: wire.Standing) -> list[float]:
    """Read the end of a trial's curve. The start is left out, as it may fall steeply."""
    query = sa.select(results.c.score).where(
        results.c.experiment == id,
        results.c.trial == standing["number"],
        results.c.step.between(standing["step"] // 4 + 1, standing["step"]),
        results.c.score.is_not(None),
    )
    return list(execute(query.order_by(results.c.step.desc()).limit(_LAST_VALUES)).scalars())


def _tie(leaders: Sequence[wire.Standing], deviation: float | None, source: str) -> str | None:
    """Describe the lead if it is within the noise of values that vary by `deviation`."""
    if len(leaders) < 2 or not deviation:
        return None
    first, second = leaders[:2]
    seeds = (len(each.get("repeats", [each])) for each in (first, second))
    error = deviation * math.sqrt(sum(1 / count for count in seeds))
    gap = abs(first["value"] - second["value"])
    if not gap < _STANDARD_ERRORS * error < math.inf:
        return None
    return (
        f"trials {first['number']} and {second['number']} cannot be told apart: their gap of "
        f"{gap:.2g} has a standard error of {error:.2g}, judging by {source}"
    )


def noise_warnings(
    execute: Execute, id: str, spec: Mapping[str, Any], leaders: Sequence[wire.Standing]
) -> Iterator[str]:
    """Warn if the lead is within the noise of the leaders' repeats, or else of their curves."""
    if spec.get("repeats", 1) > 1:
        values = ([repeat["value"] for repeat in each["repeats"]] for each in leaders)
        if tie := _tie(leaders, pooled_deviation(values), "their repeats"):
            yield tie
        return
    noise = curve_noise(_last_values(execute, id, each) for each in leaders)
    if tie := _tie(leaders, noise, "the noise in the leaders' curves"):
        may_ask = "finals" not in spec and "population" not in spec["scheduler"]
        yield tie + ". A spec with `finals` trains the best again under new seeds" * may_ask


def finals_warnings(
    finalists: Sequence[Finalist], standings: Sequence[wire.Standing]
) -> Iterator[str]:
    """Warn if the winner is not clear, was not reliable, or has no estimate."""
    steady = [s for each, s in zip(finalists, standings, strict=True) if each.mean < math.inf]
    if tie := _tie(steady, seed_deviation(finalists), "the finals' seeds"):
        yield tie
    winner = finalists[0]
    if math.inf in (winner.mean, *winner.holdout.values()):
        yield "the leader diverged or broke a constraint under another seed"
    elif not winner.holdout:
        yield "the finals have not measured the leader yet, so its value may be too good"
