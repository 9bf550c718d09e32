"""The interface of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from rungway.search.events import Promoted, Result, Stopped, TrialEvent
from rungway.search.setup import Setup
from rungway.wire import Rung

Move = Promoted | Stopped
Outlook = Literal["open", "closed", "hurried"]
"""Whether new trials may still open. When hurried, none will, and time is running out too."""


class Scheduler(ABC):
    """Decides how far each trial trains. Only `observe` may change its state.

    A decision takes effect when it comes back as an event. So a scheduler that observes the stored
    events after a restart reaches the same state without deciding anything again.
    """

    pauses = False
    """Whether trials wait between jobs. If not, `verdict` must promote or stop each one."""

    fault: str | None = None
    """Set this to a reason to fail the experiment."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def next_stop(self, trial: int, step: int) -> int:
        """Return the step at which the trial's job from `step` stops.

        At step 0, `trial` is the number of the next trial to open.
        """

    def observe(self, event: TrialEvent) -> None:  # noqa: B027 (a scheduler may need no history)
        """Update the state with the next event of the search."""

    def verdict(self, result: Result) -> Move | None:
        """Promote or stop a trial that just reached its stop step. None leaves it waiting."""
        return None

    def moves(self, outlook: Outlook) -> Iterable[Move]:
        """Return promotions and stops for waiting trials, most urgent first.

        A free worker takes the first move that the limits allow. If there is none, a new trial
        opens.
        """
        return ()

    def standing(self, trial: int) -> str | None:
        """Describe a waiting trial's rank. This becomes its reason when the search ends."""
        return None

    def plan(self, trials: int) -> list[list[Rung]]:
        """Return the brackets that this many trials would fill, for `rungway plan`."""
        return [[Rung(trials=trials, steps=self.setup.max_steps)]]

    @property
    def reserve(self) -> int:
        """How many steps of the budget must remain for another trial to open."""
        return self.setup.max_steps

    @property
    def round_size(self) -> int:
        """How many trials a plan needs in order to show the scheduler's proportions."""
        return 1
