"""Runs a loader once on a node, for each set of values of the parameters that it reads."""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from rungway.trainers import effects, randomness
from rungway.trainers.data.holding import held_form
from rungway.trainers.data.reading import Reads, WatchedParams, values_of
from rungway.trainers.data.shelf import Shelf
from rungway.wire import Params

Loader = Callable[[Params], Any]

_REMEMBERED = 4


class _Entry(NamedTuple):
    held: tuple[Any] | None
    """None tells the other workers that each must run the loader itself."""
    has_effects: bool = False
    """Whether the loader also set its module's variables, or the parameters."""


class DataCache:
    """For one experiment, which fixes the code. Files that a loader reads may change after it."""

    def __init__(self, shelf: Shelf, experiment: str) -> None:
        self._shelf = shelf
        self._experiment = experiment
        self._patterns: dict[str, list[Reads]] = {}  # what each loader has been seen to read
        self._remembered: OrderedDict[str, _Entry] = OrderedDict()

    def fetch(
        self, load: Loader, identity: object, params: Params, seed: int, *, reuse: bool = False
    ) -> Any:
        """What `load` returns under `seed`. The global random generators stay as they are.

        `reuse`: the caller changes nothing in it, and so may be given the very same object again.
        """
        if not getattr(load, "cacheable", True):
            return _run(load, params, seed)
        family = _digest(self._experiment, identity, seed)
        entry = self._find(family, params, reuse)
        while entry is None:
            turn = self._names(family, params)[:1]
            with self._shelf.alone(*turn or [family]):
                self._patterns[family] = self._shelf.get(family) or self._patterns.get(family, [])
                entry = self._find(family, params, reuse)
                # Else the loader's first run has just shown which workers need not wait.
                if entry is None and turn == self._names(family, params)[:1]:
                    return self._load(load, family, params, seed, reuse)
        if entry.held is None:
            return _run(load, params, seed)
        if entry.has_effects:
            _run(load, params, seed)
        return entry.held[0]

    def remembers(self, fetched: object) -> bool:
        return any(entry.held and entry.held[0] is fetched for entry in self._remembered.values())

    def _names(self, family: str, params: Params) -> list[str]:
        return [_name(family, params, reads) for reads in self._patterns.get(family, ())]

    def _find(self, family: str, params: Params, reuse: bool) -> _Entry | None:
        for name in self._names(family, params):
            if entry := (reuse and self._remembered.get(name)) or self._shelf.get(name):
                self._remember(name, entry, reuse)
                return entry
        return None

    def _remember(self, name: str, entry: _Entry, reuse: bool) -> None:
        if reuse:
            self._remembered[name] = entry
            self._remembered.move_to_end(name)
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)

    def _load(self, load: Loader, family: str, params: Params, seed: int, reuse: bool) -> Any:
        watched, variables = WatchedParams(params), getattr(load, "__globals__", {})
        before = effects.marks_of(variables)
        with randomness.seeded(seed):
            loaded = load(watched)
            has_effects = bool(effects.changed(before, variables)) or watched.unwatched() != params
            entry = _Entry(held_form(loaded, self._shelf.cap), has_effects)
        name = _name(family, params, watched.reads)
        params.clear()
        params.update(watched.unwatched())
        if self._shelf.put(name, entry):
            entry = self._shelf.get(name) or entry  # Its own copy is then freed.
        else:
            self._shelf.put(name, _Entry(None))
        self._remember(name, entry, reuse)
        if watched.reads not in (patterns := self._patterns[family]):
            patterns.append(watched.reads)
        self._shelf.put(family, patterns)
        return entry.held[0] if entry.held else loaded


def identity_of(load: Loader) -> bytes:
    """A function's name, or else its code and all that it has captured."""
    import cloudpickle  # Few trials need it.

    if not callable(load):
        raise TypeError("trial.data takes the function that loads the data, not the data itself")
    try:
        return hashlib.sha256(cloudpickle.dumps(load, pickle.HIGHEST_PROTOCOL)).digest()
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"trial.data cannot tell what its loader depends on ({error}); give it a function that "
            "takes the parameters, and uses neither the trial nor an open file from outside"
        ) from None


def _run(load: Loader, params: Params, seed: int) -> Any:
    with randomness.seeded(seed):
        return load(params)


def _name(family: str, params: Params, reads: Reads) -> str:
    return _digest(family, reads, values_of(params, reads))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
