from abc import ABC, abstractmethod
from collections.abc import Iterator

from rungway.search.events import Event, Promoted, Result, Stopped
from rungway.wire import Rung


class Scheduler(ABC):
    """A state machine. Only `observe` changes it; the other methods just answer.

    A decision takes effect when it comes back as an event, so a scheduler that is fed a stored
    history reaches the same state without deciding anything again.
    """

    pauses = False
    """Whether trials wait between jobs. If not, `verdict` settles each one as it arrives."""

    @abstractmethod
    def next_stop(self, step: int) -> int:
        """How far a job that starts at `step` goes."""

    @abstractmethod
    def plan(self, trials: int) -> list[list[Rung]]:
        """The brackets that so many trials would fill."""

    def observe(self, event: Event) -> None:  # noqa: B027 (a scheduler may need no history)
        """Take in the next event of the search."""

    def verdict(self, result: Result) -> Promoted | Stopped | None:
        """What becomes of a trial that just reached its stop; None leaves it waiting."""
        return None

    def promotions(self, finishing: bool) -> Iterator[Promoted]:
        """Waiting trials that deserve more steps, the most advanced first.

        When `finishing`, no more trials will come, so the best should go on however few they beat.
        """
        return iter(())
