"""Lets experiments take turns when not all fit at once, so that a large gang does not starve."""

from collections.abc import Container, Iterable, Mapping

_FIRST_WAIT_SECONDS = 10


class Turns:
    def __init__(self, turn_seconds: float) -> None:
        self._turn_seconds = turn_seconds
        self._queue: list[str] = []
        self._waited: dict[str, float] = {}
        self._has_run: set[str] = set()
        self._turns: dict[int, tuple[str, float]] = {}  # by priority: whose, and the seconds left

    def order(self, experiments: Iterable[str]) -> list[str]:
        """Return the experiments in the order of their turns. New ones join the back."""
        present = dict.fromkeys(experiments)
        self._queue = list(dict.fromkeys([*(id for id in self._queue if id in present), *present]))
        self._has_run &= present.keys()
        return self._queue

    def tick(
        self,
        seconds: float,
        running: set[str],
        due_to_run: Container[str],
        starved: Mapping[str, tuple[int, float]],
    ) -> None:
        """Advance the turns, and move an experiment that has waited long enough to the front.

        `due_to_run` wait only for other workers to leave, which does not use up a turn.
        `starved` have work and no room. Each is given with its priority and weight.
        """
        self._has_run |= running
        self._turns = {
            priority: (id, left if id in due_to_run else left - seconds)
            for priority, (id, left) in self._turns.items()
            if left > 0 and id in self._queue
        }
        self._waited = {id: self._waited.get(id, 0) + seconds for id in starved}
        for id in sorted(starved, key=lambda id: -self._waited[id] * starved[id][1]):
            priority, weight = starved[id]
            due = self._turn_seconds / weight
            due = due if id in self._has_run else min(due, _FIRST_WAIT_SECONDS)
            if priority not in self._turns and self._waited[id] >= due:
                self._queue.remove(id)
                self._queue.insert(0, id)
                self._waited[id], self._turns[priority] = 0, (id, self._turn_seconds)
