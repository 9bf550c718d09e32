"""From a recipe's `data` to a trial's training and validation batches."""

import functools
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.datasets import DECODERS, read_built_in
from rungway.trainers.recipes.supervised.options import SupervisedOptions
from rungway.trainers.recipes.supervised.sources import Collate, Source, TensorSource, source_of
from rungway.wire import Params

_KEPT = 4
_TABLES = "rungway.trainers.recipes.tables.data:TableData"


class RecipeData(ABC):
    own_loader: Callable[[Params], Any] | None = None
    collate: Collate | None = None

    def __init__(self, spec: WorkerSpec, cache: DataCache, dtype: torch.dtype) -> None:
        self._cache, self._dtype, self._gpus = cache, dtype, spec.resources.gpus or 1

    @abstractmethod
    def batches(self, seed: int, params: Params) -> tuple[Batches, Batches]:
        """Return the training and the validation batches.

        Trials with the same tensors get the same sources, and so share one copy on a device.
        """

    @abstractmethod
    def leave_device(self) -> None:
        """Free the device's copies of the data. A trial that needs one makes it anew."""


def data_for(
    spec: WorkerSpec, recipe: SupervisedOptions, cache: DataCache, dtype: torch.dtype
) -> RecipeData:
    if recipe.data != "table":
        return _Datasets(spec, recipe, cache, dtype)
    if importlib.util.find_spec("pyarrow") is None:
        raise LoadError("`data: table` needs pyarrow on the workers: pip install pyarrow")
    data: RecipeData = resolve(_TABLES)(spec, recipe, cache, dtype)
    return data


class _Datasets(RecipeData):
    """A built-in data set, or the user's own."""

    def __init__(
        self, spec: WorkerSpec, recipe: SupervisedOptions, cache: DataCache, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, cache, dtype)
        name = recipe.data
        self._load: Callable[[int, Params], Any]
        self.own_loader = resolve(name) if ":" in name else None
        if self.own_loader:
            fetch = functools.partial(cache.fetch, self.own_loader, name, reuse=True)
            self._load = lambda seed, params: fetch(params, seed)
        else:
            path = recipe.data_file or recipe.data_dir
            self._load = read_built_in(name, path, cache)
        self.collate = resolve(recipe.collate) if recipe.collate else None
        self._decoders = DECODERS.get(name)
        self._augmentations = recipe.augment
        self._kept: list[tuple[Any, list[Source]]] = []

    def batches(self, seed: int, params: Params) -> tuple[Batches, Batches]:
        pair = self._load(seed, params)
        sources = next((own for known, own in self._kept if known is pair), None)
        self.leave_device(keep=pair)
        # A user's data set may hold threads or open files, which do not survive a fork.
        processes = params.get("loader_workers", 0 if self.own_loader else torch.get_num_threads())
        training, validation = sources or self._sources(pair, processes)
        size = params.get("batch_size", 128)
        return (
            Batches(training, size, self._dtype, self._augmentations),
            Batches(validation, size, self._dtype),
        )

    def leave_device(self, keep: object = None) -> None:
        for pair, sources in self._kept:
            for source in sources if pair is not keep else ():
                source.leave_device()

    def _sources(self, pair: Any, processes: Any) -> list[Source]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("the recipe's data function must return (training, validation)")
        if not (isinstance(processes, int) and processes >= 0):
            raise ValueError(f"loader_workers must be a whole number, 0 or more; got {processes!r}")
        sources = [
            source_of(part, self._decoders, processes, self._gpus, self.collate) for part in pair
        ]
        # What is not cached is new for every job, and would only pile up here.
        is_lasting = not self.own_loader or self._cache.remembers(pair)
        if is_lasting and all(isinstance(source, TensorSource) for source in sources):
            for source in sources:
                source.is_lasting = True
            self._kept = [(pair, sources), *self._kept][:_KEPT]
        return sources
