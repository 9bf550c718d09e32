"""Checkpoints that stay in device memory, for a promotion, a clone, or the background writer."""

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
    """Copy a state like `copy.deepcopy`, but many times faster, and append its tensors' sizes."""
    if isinstance(state, Tensor):
        sizes.append(state.nbytes)
        return state.clone()
    if isinstance(state, dict):
        state = copy.copy(state)  # A model's state keeps its versions in an attribute.
        state.update({key: _copied(value, sizes) for key, value in state.items()})
        return state
    return state if isinstance(state, int | float | None) else copy.deepcopy(state)


class CachedCheckpoint(SavedState):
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


class CheckpointCache:
    """Keeps up to `capacity` bytes of checkpoints for later jobs, and as many for the writer."""

    def __init__(self, capacity: float) -> None:
        self._capacity = capacity
        self._cached: OrderedDict[str, CachedCheckpoint] = OrderedDict()
        self._bytes = self._unwritten_bytes = 0
        self._written = threading.Condition()

    def get(self, name: str) -> CachedCheckpoint | None:
        return self._cached.get(name)

    def put(self, name: str, cached: CachedCheckpoint) -> None:
        self._cached[name] = cached
        self._bytes += cached.size
        while self._bytes > self._capacity:
            self._bytes -= self._cached.popitem(last=False)[1].size

    def clear(self) -> None:
        self._cached.clear()
        self._bytes = 0

    def for_writer(self, cached: CachedCheckpoint, write: Callable[[], _T]) -> Callable[[], _T]:
        """Count a checkpoint as unwritten until the returned function has written it.

        This waits if the writer has fallen too far behind.
        """
        with self._written:
            self._written.wait_for(lambda: self._unwritten_bytes <= self._capacity)
            self._unwritten_bytes += cached.size

        def write_and_release() -> _T:
            try:
                return write()
            finally:
                with self._written:
                    self._unwritten_bytes -= cached.size
                    self._written.notify()

        return write_and_release
