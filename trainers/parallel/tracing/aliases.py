"""Finds the activations that share memory, which they would stop doing across a cut."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.tracing.trace import Obstacle, Trace


class Aliases:
    def __init__(self) -> None:
        self._owners: Any = WeakIdKeyDictionary()  # the first activation in each storage
        self._sharers: dict[int, list[int]] = defaultdict(list)
        self._last_writes: dict[int, int] = {}

    def add(self, tensor: Tensor, number: int) -> None:
        if not tensor.is_sparse:
            self._sharers[self._owners.setdefault(tensor.untyped_storage(), number)].append(number)

    def note_write(self, tensor: Tensor, node: int) -> None:
        if not tensor.is_sparse and tensor.untyped_storage() in self._owners:
            self._last_writes[self._owners[tensor.untyped_storage()]] = node

    def obstacles(self, trace: Trace) -> Iterator[Obstacle]:
        """Forbid the cuts that two views would cross before one of them is written to."""
        for owner, write in self._last_writes.items():
            views = (trace.activations[number] for number in self._sharers[owner])
            for earlier, later in itertools.combinations(views, 2):
                if later.producer < (stop := min(earlier.last_use, later.last_use, write)):
                    reason = "writes to a tensor of which an earlier stage would have a view"
                    yield Obstacle(later.producer, stop, reason, trace.nodes[write].line, "")
