"""How a running trial communicates with its other ranks."""

import os
import time
from typing import NoReturn, TypeVar

from rungway.common.protocol import Ending

_T = TypeVar("_T")

_STOP_WAIT_SECONDS = 20


class RankGroup:
    """The ranks of one trial, which all make the same calls in the same order.

    This base class serves a trial that has one rank.
    """

    rank = 0
    size = 1

    def broadcast(self, value: _T) -> _T:
        """Return rank 0's value on every rank."""
        return value

    def gather(self, value: _T) -> list[_T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        return [value]

    def has_message(self, seconds: float = 0) -> bool:
        """Whether `broadcast` would return at once."""
        return True

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        """Report this rank's failure, and return whether the ranks can take another job.

        `is_early` says that training had not begun, so no collective is half done. If the real
        cause is another rank's death, this never returns.
        """
        return True

    def decide(self, point: str, value: _T) -> _T:
        """Broadcast a value, after checking that all ranks are at the same `point` of the trial."""
        for rank, other in enumerate(self.gather(point)):
            if other != point:
                raise RuntimeError(
                    f"rank 0 is at {point}, but rank {rank} is at {other}; all ranks must take "
                    "the same steps"
                )
        return self.broadcast(value)


def wait_to_be_stopped() -> NoReturn:
    """Wait to be stopped after another rank has died, so that its death is the one reported."""
    time.sleep(_STOP_WAIT_SECONDS)
    os._exit(3)
