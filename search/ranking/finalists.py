"""Ranks the configurations that the finals trained again, and estimates the winner's value."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rungway.wire import Params

FINAL, HOLDOUT = "final", "holdout"
"""The origins of the finals' trials: those that choose the winner, and those that measure it."""


class Run(NamedTuple):
    """One full training. Lower scores are better.

    The score is None while the trial trains or if it failed, and infinite if it diverged or ended
    infeasible.
    """

    trial: int
    params: Params
    origin: str
    score: float | None


@dataclass
class Finalist:
    """A configuration, with the scores of its trials by their numbers."""

    params: Params
    scores: dict[int, float] = field(default_factory=dict)
    holdout: dict[int, float] = field(default_factory=dict)
    """The scores that took no part in the ranking."""

    @property
    def mean(self) -> float:
        return sum(score / len(self.scores) for score in self.scores.values())


def configuration_key(params: Params) -> str:
    """Return a text that is equal for equal configurations."""
    return json.dumps(params, sort_keys=True)


def rank_finalists(runs: Sequence[Run]) -> list[Finalist]:
    """Group the runs by configuration, and order those that have a score by their mean.

    If a search was extended and had finals again, the earlier holdout counts towards the mean.
    """
    last_final = max((run.trial for run in runs if run.origin == FINAL), default=-1)
    groups: dict[str, Finalist] = {}
    for run in sorted(runs, key=lambda run: run.trial):
        if run.score is not None:
            group = groups.setdefault(configuration_key(run.params), Finalist(run.params))
            is_held_out = run.origin == HOLDOUT and run.trial > last_final
            (group.holdout if is_held_out else group.scores)[run.trial] = run.score
    return sorted((group for group in groups.values() if group.scores), key=lambda g: g.mean)


def pooled_deviation(groups: Iterable[Sequence[float]]) -> float | None:
    """Return the standard deviation within groups, or None if none has two finite values."""
    usable = [group for group in groups if len(group) > 1 and all(map(math.isfinite, group))]
    if not usable:
        return None
    freedom = sum(len(group) - 1 for group in usable)
    return math.hypot(*(statistics.stdev(g) * math.sqrt((len(g) - 1) / freedom) for g in usable))


def seed_deviation(finalists: Iterable[Finalist]) -> float | None:
    """Return how much one configuration's score varies between seeds."""
    return pooled_deviation([*each.scores.values(), *each.holdout.values()] for each in finalists)


def holdout_estimate(finalists: Sequence[Finalist]) -> tuple[float, float] | None:
    """Return the mean of the winner's holdout and its standard error, if it has a finite one.

    The scores that chose the winner flatter it, because it was chosen for them.
    """
    held = list(finalists[0].holdout.values()) if finalists else []
    deviation = seed_deviation(finalists)
    if not held or deviation is None or math.inf in held:
        return None
    return sum(score / len(held) for score in held), deviation / math.sqrt(len(held))
