"""The `grid` sampler."""

import hashlib
import json

from rungway.search.events import Event, Opened, Suggested
from rungway.search.samplers.base import Sampler
from rungway.search.setup import Setup
from rungway.wire import Params


def _digest(params: Params) -> bytes:
    return hashlib.blake2b(json.dumps(params, sort_keys=True).encode(), digest_size=12).digest()


class GridSampler(Sampler):
    """Proposes the first untried configuration, in the order of the space."""

    is_instant = works_ahead = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tried: set[bytes] = set()
        self._remaining = setup.space.configurations()
        self._next: Params | None = None

    def observe(self, event: Event) -> None:
        if isinstance(event, Opened | Suggested):
            self._tried.add(_digest(event.params))

    def was_tried(self, params: Params) -> bool:
        return _digest(params) in self._tried

    def propose(self, number: int) -> list[Params]:
        if self._next is None or self.was_tried(self._next):
            self._next = next((p for p in self._remaining if not self.was_tried(p)), None)
        return [] if self._next is None else [self._next]
