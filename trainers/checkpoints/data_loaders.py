"""Making torch's data loaders give the same batches after a pause."""

import copy
import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rungway.trainers.checkpoints.tracking import handle_for
from rungway.trainers.common import randomness
from rungway.trainers.process.meter import has_children

_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "data_collator", "base_dataloader")
_DEPTH = 3
_LOOK_AHEAD = 2  # fetches, which may have loaded batches that are yet to be trained on

BEFORE_ITERATING = -1


class PersistentWorkers:
    """Restarts loaders' persistent processes between steps, as their generators cannot be saved."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    def restart(self) -> None:
        data = sys.modules.get("torch.utils.data")
        if not (data and has_children() and sys.modules["multiprocessing"].active_children()):
            return
        for _ in range(2):
            for loader in self._loaders:
                loader._iterator = None  # Its processes end with it.
            if not sys.modules["multiprocessing"].active_children():
                return
            found = (each for each in gc.get_objects() if issubclass(type(each), data.DataLoader))
            self._loaders.update(each for each in found if vars(each).get("persistent_workers"))


def without_persistence(loaders: Iterable[Any]) -> None:
    """Have loaders start their processes anew for each pass."""
    for loader in loaders:
        if getattr(loader, "__dict__", {}).get("persistent_workers"):
            vars(loader).update(persistent_workers=False, _iterator=None)


def _holders(loaders: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the loaders, and those of their parts that may have a random generator of their own."""
    level = [(str(number), loader) for number, loader in enumerate(loaders)]
    for _ in range(_DEPTH + 1):
        level = [(path, thing) for path, thing in level if hasattr(thing, "__dict__")]
        yield from level
        level = [(f"{path}.{p}", vars(thing).get(p)) for path, thing in level for p in _PARTS]


def generators_of(loaders: Iterable[Any]) -> dict[tuple[str, str], Any]:
    """Return copies of the random generators that the loaders and their parts hold."""
    numpy = sys.modules["numpy"].random
    kinds = (random.Random, numpy.RandomState, numpy.Generator, sys.modules["torch"].Generator)
    return {
        (path, name): copy.deepcopy(value)
        for path, holder in _holders(loaders)
        for name, value in vars(holder).items()
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
    }


def restore_generators(loaders: Iterable[Any], saved: dict[tuple[str, str], Any]) -> None:
    holders = dict(_holders(loaders))
    for (path, name), generator in saved.items():
        own, theirs = handle_for(getattr(holders.get(path), name, None)), handle_for(generator)
        if own and theirs:
            own.put(theirs.get())
        elif path in holders:  # It is made at its first use.
            vars(holders[path])[name] = copy.deepcopy(generator)


class EpochPosition:
    """How far a pass over the data has got, in a form that lets it be replayed.

    An iterator cannot be saved. But with the generators as they were when it began, a new one
    shuffles and seeds its processes alike. The generators are also kept from the last fetches, for
    the batches that were loaded ahead, with their random augmentation.
    """

    def __init__(self, fetches: int = 0, generators: dict[int, Any] | None = None) -> None:
        self.fetches = fetches
        self.generators = generators or {}

    def mark(self, loaders: Iterable[Any], index: int | None = None) -> None:
        """Record the generators before a fetch, or with `BEFORE_ITERATING` before `iter`."""
        if index is None:
            index, self.fetches = self.fetches, self.fetches + 1
        self.generators[index] = randomness.capture(with_devices=False), generators_of(loaders)
        if index - _LOOK_AHEAD > 0:
            self.generators.pop(index - _LOOK_AHEAD, None)

    def rewind(self, loaders: Iterable[Any], index: int) -> None:
        if index in self.generators:
            randomness.restore(self.generators[index][0])
            restore_generators(loaders, self.generators[index][1])

    def replay(self, loaders: Iterable[Any], fetch: Callable[[int], object]) -> None:
        """Make every fetch so far again, on a new iterator."""
        for index in range(self.fetches):
            self.rewind(loaders, index)
            fetch(index)
