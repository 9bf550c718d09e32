"""How results compare."""

from dataclasses import dataclass
from typing import Protocol

from rungway.wire import Metrics


class Ordering(Protocol):
    def key(self, metrics: Metrics) -> float:
        """Lower is better. Only results at the same step are compared."""

    def describe(self, key: float) -> str: ...


@dataclass(frozen=True)
class ByMetric:
    metric: str
    mode: str

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def key(self, metrics: Metrics) -> float:
        return self.sign * float(metrics[self.metric])

    def describe(self, key: float) -> str:
        return f"{self.sign * key:.4g}"
