"""Frees a large search a little at a time.

Python frees an object's whole graph in one call, and no other thread runs meanwhile. For a search
of 100,000 trials, that is a tenth of a second.
"""

import gc
import threading
import weakref
from types import FunctionType, ModuleType

from rungway.service.engine.pacing import Pacer
from rungway.service.engine.search_runner import SearchRunner

MANY = 1000  # trials of a search, or items of a container
_ITEMS_AT_ONCE = 100
_DELAY_SECONDS = 1.0  # The runner's experiment holds the search a moment longer than the runner.


def free_gradually(runner: SearchRunner, pacer: Pacer) -> SearchRunner:
    """Return the runner. Once it is gone, a thread frees its search, if that has become large."""
    held = [runner.search]

    def begin() -> None:
        if held[0].opened > MANY:
            thread = threading.Timer(_DELAY_SECONDS, free)
            thread.daemon = True
            thread.start()

    def free() -> None:
        items = _items_of_large_containers(held.pop())  # Now only this list keeps them alive.
        for _ in pacer.paced(range(0, len(items), _ITEMS_AT_ONCE)):
            del items[-_ITEMS_AT_ONCE:]

    weakref.finalize(runner, begin).atexit = False
    return runner


def _items_of_large_containers(root: object) -> list[object]:
    items: list[object] = []
    seen, unvisited = {id(root)}, [root]
    while unvisited:
        children = gc.get_referents(unvisited.pop())
        if len(children) > MANY:
            items += children
            continue
        for child in children:
            if id(child) not in seen and not isinstance(child, type | ModuleType | FunctionType):
                seen.add(id(child))
                unvisited.append(child)
    return items
