"""Tracks what one attempt has used and cost, from its worker's readings and price."""

from rungway.service.store.rows import WorkerRow
from rungway.wire import Usage


class UsageMeter:
    def __init__(self, worker: WorkerRow, stored: Usage | None) -> None:
        self.unread_seconds = 0.0
        """The attempt's share of the time since the last reading. A lost attempt costs that too."""
        self._worker = worker
        self._reading = stored or {}

    def record(self, reading: Usage) -> None:
        self._reading, self.unread_seconds = reading, 0

    def set_seconds(self, seconds: float) -> None:
        """Replace the estimated time with the time that the worker reports at the job's end."""
        self.record(self._reading | {"seconds": seconds})

    def priced(self, reading: Usage) -> Usage:
        """Add the GPU seconds and the cost to a reading."""
        seconds, worker = reading.get("seconds", 0), self._worker
        return reading | {"gpu_seconds": seconds * worker.gpus, "cost": seconds * worker.price}

    @property
    def _seconds(self) -> float:
        return self._reading.get("seconds", 0) + self.unread_seconds

    @property
    def usage(self) -> Usage:
        return self.priced(self._reading | {"seconds": self._seconds})

    @property
    def cost(self) -> float:
        return self._seconds * self._worker.price
