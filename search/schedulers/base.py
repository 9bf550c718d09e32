from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from rungway.search.events import Promoted, Result, Stopped, TrialEvent
from rungway.search.setup import Setup
from rungway.wire import Rung

Move = Promoted | Stopped
Outlook = Literal["open", "closed", "hurried"]
"""New trials may still come; no more will; or no more will, and time is running out."""


class Scheduler(ABC):
    """A state machine. Only `observe` changes it; the other methods just answer.

    A decision takes effect when it comes back as an event, so a scheduler that is fed a stored
    history reaches the same state without deciding anything again.
    """

    pauses = False
    """Whether trials wait between jobs. If not, `verdict` settles each one as it arrives."""

    fault: str | None = None
    """Set this to fail the experiment, with the reason."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def next_stop(self, trial: int, step: int) -> int:
        """How far a trial's job goes from `step`. At step 0, the trial is the next to open."""

    def observe(self, event: TrialEvent) -> None:  # noqa: B027 (a scheduler may need no history)
        """Take in the next event of the search."""

    def verdict(self, result: Result) -> Move | None:
        """What becomes of a trial that just reached its stop; None leaves it waiting."""
        return None

    def moves(self, outlook: Outlook) -> Iterable[Move]:
        """What to do with waiting trials, most urgent first. With none, a new trial opens.

        A free worker takes the first move that the limits allow.
        """
        return ()

    def standing(self, trial: int) -> str | None:
        """How a waiting trial compares, for the reason that it is given when the search ends."""
        return None

    def plan(self, trials: int) -> list[list[Rung]]:
        """The brackets that so many trials would fill."""
        return [[Rung(trials=trials, steps=self.setup.max_steps)]]

    @property
    def reserve(self) -> int:
        """The steps that must be left for one more trial to open."""
        return self.setup.max_steps

    @property
    def round_size(self) -> int:
        """How many trials show the proportions of a plan."""
        return 1
