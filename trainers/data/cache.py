"""Runs a loader once on each node for each set of values of the parameters that it reads."""

import contextlib
import hashlib
import json
import os
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from rungway.trainers.common import randomness
from rungway.trainers.data import side_effects
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.data.cacheable import cached_form
from rungway.trainers.data.global_reads import hash_globals
from rungway.trainers.data.param_reads import Reads, RecordingParams, values_of
from rungway.wire import Params

Loader = Callable[[Params], Any]

_REMEMBERED = 4
# Part of every key. The files pickle the two classes below by name and outlive an upgrade, so
# raise this when either changes.
_FORMAT = 2


class _Entry(NamedTuple):
    """A loader's cached result."""

    cached: tuple[Any] | None
    """The result in a tuple of one, or None if each worker must run the loader itself."""


class _LoaderHistory(NamedTuple):
    """What the node's workers have seen a loader do: the sets of parameters that it has read."""

    patterns: tuple[Reads, ...] = ()
    has_effects: bool = False
    """Whether it also changed the parameters, or global variables of the user's modules."""


class DataCache:
    """Caches the results of one experiment's loaders, for one version of its code.

    Entries are not shared between experiments, because the files that a loader reads may have
    changed.
    """

    def __init__(self, folder: CacheFolder, experiment: str) -> None:
        self._folder = folder
        self._experiment = experiment
        self._histories: defaultdict[str, _LoaderHistory] = defaultdict(_LoaderHistory)
        self._remembered: OrderedDict[str, _Entry] = OrderedDict()
        self.base_models: dict[int, Any] = {}
        """What `trial.base_model` keeps, by the order of its calls within a job."""
        self.variants: tuple[str, ...] = ()
        """The results of preparation steps that this job has, any of which a loader may read."""

    @property
    def given_cap(self) -> float | None:
        """The cap that the service has set for all nodes, if it has set one."""
        return self._folder.given_cap

    def fetch(
        self, load: Loader, identity: object, params: Params, seed: int, *, reuse: bool = False
    ) -> Any:
        """Return what `load` gives under `seed`, leaving the global random generators unchanged.

        With `reuse`, the caller promises not to change the result, and may get the same object
        again.
        """
        if not getattr(load, "cacheable", True):
            return _run(load, params, seed)
        loader_key = _digest(
            _FORMAT, self._experiment, identity, seed, _declared_key(load), *self.variants
        )
        entry = self._find(loader_key, params, reuse)
        while entry is None:
            first_key = self._names(loader_key, params)[:1]
            with self._folder.locked(*first_key or [loader_key]):
                self._histories[loader_key] = (
                    self._folder.get(loader_key) or self._histories[loader_key]
                )
                entry = self._find(loader_key, params, reuse)
                # If the key has changed, another worker has just found out which parameters the
                # loader reads. Lock the new key, so that workers with other values need not wait.
                if entry is None and first_key == self._names(loader_key, params)[:1]:
                    return self._load(load, loader_key, params, seed, reuse)
        if entry.cached is None:
            return _run(load, params, seed)
        if self._histories[loader_key].has_effects:
            _run(load, params, seed)
        return entry.cached[0]

    def share(
        self,
        identity: object,
        make: Callable[[], Any],
        seed: int = 0,
        may_store: Callable[[Any], bool] = lambda made: True,
    ) -> Any:
        """Return what `make` gives under `seed`, which runs once on the node if its result fits.

        The arrays in it are mapped copy-on-write, so a change to them stays in this result.
        """
        name = _digest(_FORMAT, self._experiment, identity, seed)
        with self._folder.locked(name):
            # A model's own code from the hub can be imported only once this process has loaded it.
            with contextlib.suppress(ImportError):
                if (found := self._folder.get(name)) is not None:
                    return found
            with randomness.seeded(seed):
                made = make()
            is_stored = may_store(made) and self._folder.put(name, made)
            return self._folder.get(name) if is_stored else made

    def on_disk(self, identity: object, size: int, write: Callable[[BinaryIO], None]) -> BinaryIO:
        """Return a file that is too large to cache in memory. It is written once on the node."""
        return self._folder.large_file(_digest(_FORMAT, self._experiment, identity), size, write)

    def remembers(self, fetched: object) -> bool:
        """Return whether a fetch with `reuse` may return this same object again."""
        return any(
            entry.cached and entry.cached[0] is fetched for entry in self._remembered.values()
        )

    def _names(self, loader_key: str, params: Params) -> list[str]:
        return [_name(loader_key, params, reads) for reads in self._histories[loader_key].patterns]

    def _find(self, loader_key: str, params: Params, reuse: bool) -> _Entry | None:
        for name in self._names(loader_key, params):
            if entry := (reuse and self._remembered.get(name)) or self._folder.get(name):
                self._remember(name, entry, reuse)
                return entry
        return None

    def _remember(self, name: str, entry: _Entry, reuse: bool) -> None:
        if reuse:
            self._remembered[name] = entry
            self._remembered.move_to_end(name)
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)

    def _load(self, load: Loader, loader_key: str, params: Params, seed: int, reuse: bool) -> Any:
        recording, variables = RecordingParams(params), side_effects.UserGlobals([load])
        before, contents = variables.fingerprints(), _inferred_key(load)
        with randomness.seeded(seed):
            loaded = load(recording)
            # Fingerprints cover all variables roughly, and hashes the loader's own exactly.
            after = _inferred_key(load)
            has_effects = (
                bool(variables.changes_since(before))
                or any(after.get(name, digest) != digest for name, digest in contents.items())
                or recording.plain() != params
            )
            entry = _Entry(cached_form(loaded, self._folder.cap))
        name = _name(loader_key, params, recording.reads)
        params.clear()
        params.update(recording.plain())
        if self._folder.put(name, entry):
            # Mapping the file frees this process's own copy.
            entry = self._folder.get(name) or entry
        else:
            self._folder.put(name, _Entry(None))
        self._remember(name, entry, reuse)
        known = self._histories[loader_key]
        patterns = tuple(dict.fromkeys([*known.patterns, recording.reads]))
        self._histories[loader_key] = _LoaderHistory(patterns, has_effects or known.has_effects)
        self._folder.put(loader_key, self._histories[loader_key])
        return entry.cached[0] if entry.cached else loaded


def identity_of(load: Callable[..., Any], call: str = "trial.data") -> bytes:
    """Hash a loader and the global variables that it reads, unless it has a `cache_key`.

    An importable loader counts by its name, and any other by its code and what it has captured.
    """
    import cloudpickle  # Few trials need it.

    if not callable(load):
        raise TypeError(f"{call} takes the function that loads the data, not the data itself")
    try:
        pickled = cloudpickle.dumps(load, pickle.HIGHEST_PROTOCOL)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"{call} cannot tell what its loader depends on ({error}); give it a function that "
            "uses only its arguments, and neither the trial nor an open file from outside"
        ) from None
    return hashlib.sha256(pickled + repr(_inferred_key(load)).encode()).digest()


def _declared_key(load: Loader) -> str | None:
    """Return the loader's `cache_key` as JSON, after calling it if it is a function."""
    if (key := getattr(load, "cache_key", None)) is None:
        return None
    value = key() if callable(key) else key
    try:
        return json.dumps(value, sort_keys=True, default=os.fspath)
    except TypeError as error:
        raise TypeError(
            "a loader's cache_key must be made of numbers, text, paths, lists and dicts, or be a "
            f"function that returns those ({error})"
        ) from None


def _inferred_key(load: Loader) -> dict[str, bytes]:
    """Hash the global variables that the loader reads, unless it declares what it depends on."""
    is_inferred = getattr(load, "cacheable", True) and getattr(load, "cache_key", None) is None
    return hash_globals(load) if is_inferred else {}


def _run(load: Loader, params: Params, seed: int) -> Any:
    with randomness.seeded(seed):
        return load(params)


def _name(loader_key: str, params: Params, reads: Reads) -> str:
    return _digest(loader_key, reads, values_of(params, reads))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
