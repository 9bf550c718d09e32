"""Checking what a trial reports."""

import difflib
import math
from collections.abc import Collection, Container, Mapping
from typing import Any

from rungway.common import size_limits
from rungway.wire import Metrics, to_value


class MetricError(ValueError):
    """A trial has reported something that is not a valid metric or step."""


class MetricChecker:
    """Validates one trial's metrics. It spans the trial's steps, as the limit on names does."""

    def __init__(self, objective: str, derived: Container[str] = ()) -> None:
        """A trial may report a `derived` metric only as not finite, to say that it has diverged."""
        self._derived = derived
        self._objective = objective
        self._names: set[str] = set()

    def clean(self, reported: Mapping[str, Any]) -> Metrics:
        for name in reported.keys() - self._names:
            if not 0 < len(name) <= size_limits.METRIC_NAME_LENGTH or not name.isprintable():
                raise MetricError(
                    f"a metric's name is 1 to {size_limits.METRIC_NAME_LENGTH} printable "
                    f"characters; "
                    f"got {name[:150]!r}"
                )
            if name in self._derived and math.isfinite(_number(name, reported[name])):
                raise MetricError(f"the league works out {name}; call trial.report_match instead")
            if len(self._names) >= size_limits.METRICS_PER_TRIAL:
                raise MetricError(
                    f"a trial may report up to {size_limits.METRICS_PER_TRIAL} metrics"
                )
            self._names.add(name)
        return {name: to_value(_number(name, value)) for name, value in reported.items()}

    @property
    def is_misspelt(self) -> bool:
        return is_misspelt(self._objective, self._names)

    def diverges(self, metrics: Metrics) -> bool:
        return not math.isfinite(float(metrics.get(self._objective, 0)))


def is_misspelt(objective: str, reported: Collection[str]) -> bool:
    """Whether the objective has not been reported, but a very similar name has."""
    return objective not in reported and bool(
        difflib.get_close_matches(objective, reported, 1, 0.85)
    )


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        is_on_gpu = getattr(value, "is_cuda", False)
        if isinstance(error, RuntimeError) and is_on_gpu and value.numel() == 1:
            raise  # A GPU reports an earlier kernel's error when the host next waits for it.
        raise MetricError(
            f"the metric {name} must be one number, not {value!r:.80}; trial.note stores others"
        ) from None
