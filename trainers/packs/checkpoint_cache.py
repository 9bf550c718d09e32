"""Checkpoints that stay in the host's memory, for a promotion, a clone, or the background writer.

The writer's thread must not touch a GPU, where a CUDA graph may be being captured.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from rungway.trainers.checkpoints.inheritance import Settings
from rungway.trainers.checkpoints.saved_state import SavedState

_T = TypeVar("_T")

_OVERHEAD_BYTES = 40_000  # mostly the generators' states


def _copied(state: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Copy a state like `copy.deepcopy`, but many times faster. `move` copies each tensor."""
    if isinstance(state, Tensor):
        return move(state)
    if isinstance(state, dict):
        state = copy.copy(state)  # A model's state keeps its versions in an attribute.
        state.update({key: _copied(value, move) for key, value in state.items()})
        return state
    if type(state) in (list, tuple):
        return type(state)(_copied(part, move) for part in state)
    return state if isinstance(state, int | float | None) else copy.deepcopy(state)


class CachedCheckpoint(SavedState):
    def __init__(
        self, states: dict[str, Any], random: dict[str, Any], built: dict[str, Settings]
    ) -> None:
        self.size = _OVERHEAD_BYTES
        self._devices: dict[int, torch.device] = {}  # by the id of each copy
        self.states = _copied(states, self._to_host)
        self.objects = dict.fromkeys(states, "")
        self.random, self.built = random, built

    def _to_host(self, tensor: Tensor) -> Tensor:
        kept = tensor.to("cpu", copy=True)
        self.size += kept.nbytes
        self._devices[id(kept)] = tensor.device
        return kept

    def load(self, name: str) -> Any:
        """Return a copy of an object's state, with each tensor on the device that it came from."""
        return _copied(self.states[name], lambda kept: kept.to(self._devices[id(kept)], copy=True))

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
