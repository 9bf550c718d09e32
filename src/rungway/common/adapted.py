"""The names under which trials of other tools' code store what those tools need back."""

from collections.abc import Iterable

UNLIMITED = 10**9
"""Stands for no limit, where a spec needs one."""

OPTUNA_STEP = "optuna_step"
"""The metric that holds the `step` of a `report`. The step of the returned value has none."""
NOT_FINITE = "optuna_value"
"""The metric that holds a reported value that is not finite, as a goal's would end the trial."""
OPTUNA_NOTE = "rungway:optuna"
"""The note with an objective's `constraints`, `system`, `error`, `stop` and `has_ended`."""
VIOLATION = "violation"
"""The metric that sums the positive values among a trial's constraints."""

ITERATION = "training_iteration"
LATEST, BEST = "latest", "best"
"""A checkpoint's folders for two of a trainable's own, each with a `.json` beside it."""


def violation(constraints: Iterable[float]) -> float:
    """Return the value of the metric `VIOLATION`. It is 0 if every constraint is met."""
    return sum(max(each, 0) for each in constraints)
