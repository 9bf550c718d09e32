"""When not all experiments fit at once, they take turns. So a large gang does not starve."""

from collections.abc import Container, Iterable, Mapping

_FIRST_WAIT_SECONDS = 10


class Turns:
    def __init__(self, turn_seconds: float) -> None:
        self._turn_seconds = turn_seconds
        self._queue: list[str] = []
        self._waited: dict[str, float] = {}
        self._has_run: set[str] = set()
        self._turns_left: dict[int, float] = {}  # seconds, at each priority

    def order(self, experiments: Iterable[str]) -> list[str]:
        """New ones join the back."""
        present = dict.fromkeys(experiments)
        self._queue = list(dict.fromkeys([*(id for id in self._queue if id in present), *present]))
        self._has_run &= present.keys()
        return self._queue

    def tick(
        self, seconds: float, served: Container[str], shut_out: Mapping[str, tuple[int, float]]
    ) -> None:
        """`shut_out` have work and no worker. Each is given with its priority and weight."""
        self._has_run.update(id for id in self._queue if id in served)
        self._turns_left = {p: left - seconds for p, left in self._turns_left.items() if left > 0}
        self._waited = {id: self._waited.get(id, 0) + seconds for id in shut_out}
        for id in sorted(shut_out, key=lambda id: -self._waited[id] * shut_out[id][1]):
            priority, weight = shut_out[id]
            due = self._turn_seconds / weight
            due = due if id in self._has_run else min(due, _FIRST_WAIT_SECONDS)
            if priority not in self._turns_left and self._waited[id] >= due:
                self._queue.remove(id)
                self._queue.insert(0, id)
                self._waited[id], self._turns_left[priority] = 0, self._turn_seconds
