"""Lets long work in a thread of the service give way to the workers' calls.

Python runs one thread at a time. A call gives up its turn at each read and write, so beside a
thread that computes it would wait a dozen times.
"""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_SLICE_SECONDS = 0.0003
_REST_SECONDS = 0.005


class Pacer:
    def __init__(self) -> None:
        self._called_at = -math.inf

    def note_call(self) -> None:
        self._called_at = time.monotonic()

    def rest_after(self, seconds: float) -> None:
        """Rest after having held the engine's lock this long, and longer while calls come."""
        has_calls = time.monotonic() - self._called_at < 1
        time.sleep(seconds * _REST_SECONDS / _SLICE_SECONDS if has_calls else _SLICE_SECONDS)

    def paced(self, items: Iterable[_T]) -> Iterator[_T]:
        """Yield the items at full speed, or a few at a time while calls are being answered."""
        rested_at = time.monotonic()
        for item in items:
            now = time.monotonic()
            if now - self._called_at < _REST_SECONDS and now - rested_at > _SLICE_SECONDS:
                time.sleep(_REST_SECONDS)
                rested_at = time.monotonic()
            yield item
