"""The interface of a tracker."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rungway import wire
from rungway.common.templates import as_text


class Tracker(ABC):
    """Keeps one run for each trial. Any method may raise, and is then called again later."""

    def __init__(self, home: Path) -> None:
        """`home` is where files go if the operator has named no other place."""
        self.home = home

    @abstractmethod
    def send(
        self,
        experiment: wire.Experiment,
        trial: wire.TrialSummary,
        steps: Sequence[wire.StepMetrics],
        has_ended: bool,
    ) -> None:
        """Add steps to the trial's run, which is created or reopened as needed."""

    def close(self) -> None:  # noqa: B027 (a tracker may hold nothing open)
        """Write what is still buffered."""


def ending_of(trial: wire.TrialSummary) -> str:
    """Say why a trial ended."""
    return f"{trial['state']}: {trial['reason']}" if trial["reason"] else trial["state"]


def flat_params(params: wire.Params) -> dict[str, int | float | str]:
    """Return the parameters with every value that is not a number as text."""
    return {k: v if isinstance(v, int | float) else as_text(v) for k, v in params.items()}
