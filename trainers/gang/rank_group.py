"""What a running trial asks of the other ranks. With one rank, there is nobody to ask."""

import os
import time
from typing import NoReturn, TypeVar

from rungway.common.protocol import Ending

_T = TypeVar("_T")

_LINGER_SECONDS = 20


class RankGroup:
    """Every rank makes the same calls, in the same order. Rank 0 decides."""

    rank = 0
    size = 1

    def agree(self, value: _T) -> _T:
        """Rank 0's value."""
        return value

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value on rank 0, and nothing on the others."""
        return [value]

    def has_word(self, seconds: float = 0) -> bool:
        """Whether `agree` would return at once."""
        return True

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        """This rank's code has failed. Says whether the ranks are fit for another job.

        `is_early`: whether it had yet to begin training, so that no collective is half done.
        If the real cause is another rank's death, this never returns.
        """
        return True

    def decide(self, point: str, value: _T) -> _T:
        """As `agree`, once all ranks have come to the same `point` of the trial."""
        for rank, other in enumerate(self.gather(point)):
            if other != point:
                raise RuntimeError(
                    f"rank 0 is at {point}, but rank {rank} is at {other}; all ranks must take "
                    "the same steps"
                )
        return self.agree(value)


def linger() -> NoReturn:
    """Another rank is gone. Waiting to be stopped leaves its death as the one that is reported."""
    time.sleep(_LINGER_SECONDS)
    os._exit(3)
