"""The delays between the tries of something that may fail for a while."""

import time


class Backoff:
    """Sleeps between tries, twice as long each time, until `seconds` from its creation are up."""

    def __init__(self, seconds: float, first_delay: float, longest_delay: float) -> None:
        self._seconds = seconds
        self._delay = first_delay
        self._longest_delay = longest_delay
        self.reset_deadline()

    def reset_deadline(self) -> None:
        """Allow the full time again, from now. The delay stays as long as it has grown."""
        self._deadline = time.monotonic() + self._seconds

    def wait(self) -> bool:
        """Sleep until the next try and return True, or return False at once if the time is up."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(self._delay, left))
        self._delay = min(2 * self._delay, self._longest_delay)
        return True
