"""An experiment's goals: its objectives, its constraints and its tolerance."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rungway.wire import Value

_Metrics = Mapping[str, Value]


class Tolerance(NamedTuple):
    """How far a result may be from the best, as an amount or as a share of the best."""

    amount: float
    is_relative: bool

    @classmethod
    def read(cls, given: object) -> "Tolerance":
        """Parse a tolerance such as 0.01 or "1%"."""
        text = str(given).strip()
        try:
            amount = float(text.removesuffix("%"))
        except ValueError:
            amount = math.nan
        if not 0 <= amount < math.inf:
            raise ValueError(
                f"must be a share such as 1%, or an amount of the metric; got {text[:40]!r}"
            )
        return cls(amount / 100, True) if text.endswith("%") else cls(amount, False)

    def edge(self, best: float) -> float:
        """Return the highest score within the tolerance, with slack for rounding errors."""
        slack = self.amount * (abs(best) if self.is_relative else 1)
        return best + slack * (1 + 1e-9)


@dataclass(frozen=True)
class Goals:
    objectives: Mapping[str, str]
    """Each metric's mode. The first is the one that a trial's `value` shows."""
    constraints: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    tolerance: Tolerance | None = None

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "Goals":
        """Read the goals from a spec's JSON form."""
        return cls(
            spec.get("objectives") or {spec["metric"]: spec["mode"]},
            spec.get("constraints", {}),
            Tolerance.read(spec["tolerance"]) if "tolerance" in spec else None,
        )

    @property
    def names(self) -> list[str]:
        return list({**self.objectives, **self.constraints})

    def sign(self, name: str) -> int:
        return -1 if self.objectives.get(name) == "max" else 1

    def score(self, name: str, metrics: _Metrics) -> float:
        """Return a metric signed so that lower is better. A missing one scores worst."""
        score = self.sign(name) * float(metrics.get(name, math.nan))
        return math.inf if math.isnan(score) else score

    def point(self, metrics: _Metrics) -> tuple[float, ...]:
        """Return the scores of all the objectives."""
        return tuple(self.score(name, metrics) for name in self.objectives)

    def diverged(self, metrics: _Metrics) -> str | None:
        """Return the name of an objective that is not finite, or None."""
        return next(
            (n for n in self.objectives if not math.isfinite(float(metrics.get(n, 0)))), None
        )

    def _breaches(self, metrics: _Metrics) -> Iterator[tuple[str, float, str, float]]:
        for name, bounds in self.constraints.items():
            for side, bound in bounds.items() if name in metrics else ():
                value = float(metrics[name])
                if not (value <= bound if side == "max" else value >= bound):
                    yield name, value, side, bound

    def violation(self, metrics: _Metrics) -> float:
        """Sum the relative distances outside the constraints. A missing metric adds nothing."""
        total = sum(
            abs(v - bound) / (abs(bound) or 1) for _, v, _, bound in self._breaches(metrics)
        )
        return math.inf if math.isnan(total) else total

    def breach(self, metrics: _Metrics) -> str:
        """Describe the broken constraints, as in "latency_ms is 7.2, and its max is 5"."""
        return "; ".join(
            f"{name} is {value:.4g}, and its {side} is {bound:g}"
            for name, value, side, bound in self._breaches(metrics)
        )

    def is_eligible(self, metrics: _Metrics) -> bool:
        """Return whether a result is complete, finite and feasible, and so may be ranked."""
        is_whole = all(name in metrics for name in (*self.objectives, *self.constraints))
        return is_whole and not self.diverged(metrics) and not self.violation(metrics)
