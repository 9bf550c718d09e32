"""Runs a loader once on a node, for each set of values of the parameters that it reads."""

import hashlib
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rungway.trainers.common import randomness
from rungway.trainers.data import side_effects
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.data.holding import held_form
from rungway.trainers.data.reading import Reads, WatchedParams, values_of
from rungway.wire import Params

Loader = Callable[[Params], Any]

_REMEMBERED = 4


class _Entry(NamedTuple):
    held: tuple[Any] | None
    """None tells the other workers that each must run the loader itself."""


class _Habits(NamedTuple):
    """What a loader has been seen to do, by any worker of the node."""

    patterns: tuple[Reads, ...] = ()
    has_effects: bool = False
    """Whether it also set the parameters, or variables of the user's modules."""


class DataCache:
    """For one experiment, which fixes the code. Files that a loader reads may change after it."""

    def __init__(self, shelf: CacheFolder, experiment: str) -> None:
        self._shelf = shelf
        self._experiment = experiment
        self._habits: defaultdict[str, _Habits] = defaultdict(_Habits)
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
                self._habits[family] = self._shelf.get(family) or self._habits[family]
                entry = self._find(family, params, reuse)
                # Else the loader's first run has just shown which workers need not wait.
                if entry is None and turn == self._names(family, params)[:1]:
                    return self._load(load, family, params, seed, reuse)
        if entry.held is None:
            return _run(load, params, seed)
        if self._habits[family].has_effects:
            _run(load, params, seed)
        return entry.held[0]

    def remembers(self, fetched: object) -> bool:
        return any(entry.held and entry.held[0] is fetched for entry in self._remembered.values())

    def _names(self, family: str, params: Params) -> list[str]:
        return [_name(family, params, reads) for reads in self._habits[family].patterns]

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
        watched, project = WatchedParams(params), side_effects.Project([load])
        before = project.marks()
        with randomness.seeded(seed):
            loaded = load(watched)
            has_effects = bool(project.changes_since(before)) or watched.unwatched() != params
            entry = _Entry(held_form(loaded, self._shelf.cap))
        name = _name(family, params, watched.reads)
        params.clear()
        params.update(watched.unwatched())
        if self._shelf.put(name, entry):
            entry = self._shelf.get(name) or entry  # Its own copy is then freed.
        else:
            self._shelf.put(name, _Entry(None))
        self._remember(name, entry, reuse)
        known = self._habits[family]
        patterns = tuple(dict.fromkeys([*known.patterns, watched.reads]))
        self._habits[family] = _Habits(patterns, has_effects or known.has_effects)
        self._shelf.put(family, self._habits[family])
        return entry.held[0] if entry.held else loaded


def identity_of(load: Loader) -> bytes:
    """Its name, or else its code and all that it has captured; and the settings that it reads."""
    import cloudpickle  # Few trials need it.

    if not callable(load):
        raise TypeError("trial.data takes the function that loads the data, not the data itself")
    try:
        pickled = cloudpickle.dumps(load, pickle.HIGHEST_PROTOCOL)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"trial.data cannot tell what its loader depends on ({error}); give it a function that "
            "takes the parameters, and uses neither the trial nor an open file from outside"
        ) from None
    return hashlib.sha256(pickled + repr(side_effects.settings_read_by(load)).encode()).digest()


def _run(load: Loader, params: Params, seed: int) -> Any:
    with randomness.seeded(seed):
        return load(params)


def _name(family: str, params: Params, reads: Reads) -> str:
    return _digest(family, reads, values_of(params, reads))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
