"""What one attempt has used and cost: its worker's readings, at its worker's price."""

from rungway.service.errors import Invalid
from rungway.service.store.rows import WorkerRow
from rungway.wire import Usage

_READINGS = {"seconds", "cpu_seconds", "peak_memory", "peak_gpu_memory", "energy"}


def check_reading(reading: Usage) -> None:
    if not all(name in _READINGS and 0 <= amount < 2**63 for name, amount in reading.items()):
        raise Invalid(f"a usage has amounts of 0 or more, of {', '.join(sorted(_READINGS))}")


class Bill:
    def __init__(self, worker: WorkerRow, stored: Usage | None) -> None:
        self.unread_seconds = 0.0
        """Its share of the time since the last reading, so that a lost attempt is billed too."""
        self._worker = worker
        self._reading = stored or {}

    def read(self, reading: Usage) -> None:
        self._reading, self.unread_seconds = reading, 0

    def settle(self, seconds: float) -> None:
        """The job's own time, as its worker tells it at the end."""
        self.read(self._reading | {"seconds": seconds})

    def priced(self, reading: Usage) -> Usage:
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
