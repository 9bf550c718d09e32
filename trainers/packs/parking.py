"""Checkpoints that are still in memory, on the device: for a promotion, a clone, or the writer."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from rungway.trainers.checkpoints.inheritance import Settings
from rungway.trainers.checkpoints.store import SavedState

_T = TypeVar("_T")

_OVERHEAD_BYTES = 40_000  # mostly the generators' states


def _copied(state: Any, sizes: list[int]) -> Any:
    """As `copy.deepcopy`, which is many times slower."""
    if isinstance(state, Tensor):
        sizes.append(state.nbytes)
        return state.clone()
    if isinstance(state, dict):
        state = copy.copy(state)  # A model's keeps its versions in an attribute.
        state.update({key: _copied(value, sizes) for key, value in state.items()})
        return state
    return state if isinstance(state, int | float | None) else copy.deepcopy(state)


class Parked(SavedState):
    def __init__(
        self, states: dict[str, Any], random: dict[str, Any], built: dict[str, Settings]
    ) -> None:
        sizes = [_OVERHEAD_BYTES]
        self.states = _copied(states, sizes)
        self.size = sum(sizes)
        self.objects = dict.fromkeys(states, "")
        self.random, self.built = random, built

    def load(self, name: str) -> Any:
        return _copied(self.states[name], [])

    @property
    def files(self) -> None:
        return None

    def relocate(self, state: Any, folders: list[str]) -> Any:
        return state


class Parking:
    """Up to `room` bytes wait for a next job, and as many again to be written."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._parked: OrderedDict[str, Parked] = OrderedDict()
        self._bytes = self._unwritten_bytes = 0
        self._written = threading.Condition()

    def get(self, name: str) -> Parked | None:
        return self._parked.get(name)

    def put(self, name: str, parked: Parked) -> None:
        self._parked[name] = parked
        self._bytes += parked.size
        while self._bytes > self._room:
            self._bytes -= self._parked.popitem(last=False)[1].size

    def clear(self) -> None:
        self._parked.clear()
        self._bytes = 0

    def for_writer(self, parked: Parked, write: Callable[[], _T]) -> Callable[[], _T]:
        """Waits if the writer has fallen too far behind."""
        with self._written:
            self._written.wait_for(lambda: self._unwritten_bytes <= self._room)
            self._unwritten_bytes += parked.size

        def write_and_release() -> _T:
            try:
                return write()
            finally:
                with self._written:
                    self._unwritten_bytes -= parked.size
                    self._written.notify()

        return write_and_release
