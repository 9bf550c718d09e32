import hashlib
import json

from rungway.search.events import Event, Opened
from rungway.search.samplers.base import Sampler
from rungway.search.space import Space
from rungway.wire import Params


def _identity(params: Params) -> bytes:
    return hashlib.blake2b(json.dumps(params, sort_keys=True).encode(), digest_size=12).digest()


class GridSampler(Sampler):
    """Proposes the first configuration, in the space's order, that no trial has had."""

    name = "grid"

    def __init__(self, space: Space) -> None:
        self._tried: set[bytes] = set()
        self._remaining = space.configurations()
        self._next = next(self._remaining, None)

    def observe(self, event: Event) -> None:
        if isinstance(event, Opened):
            self._tried.add(_identity(event.params))

    def was_tried(self, params: Params) -> bool:
        return _identity(params) in self._tried

    def propose(self, number: int) -> Params | None:
        while self._next is not None and self.was_tried(self._next):
            self._next = next(self._remaining, None)
        return self._next
