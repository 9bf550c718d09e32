"""`data: table`, as the supervised recipe sees it."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from rungway.common import size_limits
from rungway.trainers.checkpoints.tracking import Handle
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.parallel.task import LOSSES
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.data import RecipeData
from rungway.trainers.recipes.supervised.options import SupervisedOptions
from rungway.trainers.recipes.supervised.preprocessing import OfOutputs, Preprocessing
from rungway.trainers.recipes.supervised.sources import Source, TensorSource
from rungway.trainers.recipes.tables.encoding import Encoding
from rungway.trainers.recipes.tables.files import TableError
from rungway.trainers.recipes.tables.fitting import Fitted, SplitTable, TableSettings
from rungway.trainers.recipes.tables.streaming import (
    RowFile,
    Rows,
    ShufflingWriter,
    StreamedBatches,
    StreamSource,
)
from rungway.wire import Params

_KEPT = 4
_LARGEST_CACHED = 512 * size_limits.MIB
_CHANGED = "the table has changed while it was read; start a new search"


class TablePreprocessing(Preprocessing):
    """A numeric target is scaled for training, but no loss or metric is reported on that scale."""

    def __init__(self, fitted: Fitted, recipe: SupervisedOptions) -> None:
        self._encoding, self._warnings, self._model = fitted.encoding, fitted.warnings, recipe.model
        self._is_class = self._encoding.target.values is not None
        by_target = "cross_entropy" if self._is_class else "mse"
        self._loss = by_target if recipe.loss == "auto" else recipe.loss

    def track(self, trial: RunningTrial) -> None:
        state = {"encoding": dataclasses.asdict(self._encoding), "model": self._model}
        trial.track(table=Handle(lambda: state | {"params": trial.params}, self._compare, True))
        for warning in self._warnings:
            trial.hooks.messages.warn(warning)

    def _compare(self, saved: dict[str, Any]) -> None:
        if not self._encoding.is_like(Encoding.from_state(saved["encoding"])):
            raise TableError(
                "the table is not the one that this trial's checkpoint was trained on; put the "
                "earlier one back and run `rungway retry`, or start a new search"
            )

    def for_model(self, params: Params) -> Params:
        return params | self._encoding.sizes

    def loss(self, given: OfOutputs | None) -> OfOutputs:
        return LOSSES.get(self._loss) or self.in_targets_units(super().loss(given))

    def in_targets_units(self, function: OfOutputs) -> OfOutputs:
        unscaled = self._encoding.unscaled

        def on_unscaled(outputs: Tensor, targets: Tensor) -> Any:
            return function(unscaled(outputs).reshape_as(targets), unscaled(targets))

        return function if self._is_class else on_unscaled

    @property
    def loss_unit(self) -> float:
        return self._encoding.target.scale ** {"mse": 2, "l1": 1}.get(self._loss, 0)


class TableData(RecipeData):
    def __init__(
        self, spec: WorkerSpec, recipe: SupervisedOptions, cache: DataCache, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, cache, dtype)
        is_class = {"cross_entropy": True, "mse": False, "l1": False}.get(recipe.loss)
        if recipe.loss == "auto" and "val_accuracy" in spec.goals.names:
            is_class = True
        self._settings = TableSettings(recipe.target, recipe.ignore, recipe.categorical, is_class)
        self._recipe = recipe
        self._tables: dict[object, tuple[Fitted, list[Source]]] = {}

    def batches(self, seed: int, params: Params) -> tuple[Batches, Batches]:
        named = list(filter(None, (self._recipe.data_file, self._recipe.validation_file)))
        # A preparation step's link leads to another folder for each variant.
        identity = *(each if "://" in each else os.path.realpath(each) for each in named), seed
        table = self._tables.pop(identity, None) or self._load(named, identity, seed)
        self.leave_device()  # The table in use is not among them now.
        self._tables = dict([*self._tables.items(), (identity, table)][-_KEPT:])
        fitted, sources = table
        kind = StreamedBatches if isinstance(sources[0], StreamSource) else Batches
        training, validation = (
            kind(each, params.get("batch_size", 128), self._dtype) for each in sources
        )
        training.preprocessing = TablePreprocessing(fitted, self._recipe)
        return training, validation

    def leave_device(self) -> None:
        for _, sources in self._tables.values():
            for source in sources:
                source.leave_device()

    def _load(self, named: list[str], identity: object, seed: int) -> tuple[Fitted, list[Source]]:
        table = functools.cache(lambda: SplitTable(named, self._settings, seed))
        fitted: Fitted = self._cache.share(("encoding", identity), lambda: table().fit())
        encoding, width = fitted.encoding, fitted.encoding.compact_size + 1
        _describe(encoding)
        size = 4 * width * sum(encoding.rows)
        # A streamed table has another order, so a node's own memory must not decide this: a gang's
        # first stage would then read other rows than its last.
        if size <= (_LARGEST_CACHED if self._cache.given_cap is None else self._cache.given_cap):
            arrays = self._cache.share(("rows", identity), lambda: _in_memory(table(), fitted))
            return fitted, [self._source(rows, encoding) for rows in arrays]

        def parts(file: BinaryIO) -> list[RowFile]:
            spans = zip((0, encoding.rows[0]), encoding.rows, strict=True)
            return [RowFile(file, width, first, count) for first, count in spans]

        def write(file: BinaryIO) -> None:
            writers = [ShufflingWriter(part, seed) for part in parts(file)]
            for part, rows in _encoded(table(), fitted):
                writers[part].add(rows)
            for writer in writers:
                writer.finish()

        file = self._cache.on_disk(("rows", identity), size, write)
        return fitted, [StreamSource(part, encoding) for part in parts(file)]

    def _source(self, rows: Rows, encoding: Encoding) -> TensorSource:
        whole = torch.from_numpy(rows)
        tensors, decoders = (whole[:, :-1], whole[:, -1]), (encoding.expand, encoding.typed_targets)
        source = TensorSource(tensors, None, decoders, encoding.target.values, self._gpus)
        source.is_lasting = True
        return source


def _encoded(table: SplitTable, fitted: Fitted) -> Iterator[tuple[int, Rows]]:
    """Yield encoded rows, with 0 if they are for training and 1 if for validation."""
    encoding, left = fitted.encoding, list(fitted.encoding.rows)
    for columns, is_validation in table.rows(fitted.types):
        targets = encoding.encode_targets(columns[encoding.target.name])
        rows = np.column_stack([encoding.compact(columns), targets.astype(np.float32)])
        for part in (0, 1):
            left[part] -= len(own := rows[is_validation == part])
            if left[part] < 0 or (encoding.target.values and (targets < 0).any()):
                raise TableError(_CHANGED)
            yield part, own
    if any(left):
        raise TableError(_CHANGED)


def _in_memory(table: SplitTable, fitted: Fitted) -> list[Rows]:
    width, done = fitted.encoding.compact_size + 1, [0, 0]
    arrays = [np.empty((count, width), np.float32) for count in fitted.encoding.rows]
    for part, rows in _encoded(table, fitted):
        arrays[part][done[part] : done[part] + len(rows)] = rows
        done[part] += len(rows)
    return arrays


def _describe(encoding: Encoding) -> None:
    target, (training, validation) = encoding.target, encoding.rows
    kind = f"one of {len(target.values)} classes" if target.values else "a number"
    print(f"The table has {training:,} rows to train on and {validation:,} to validate on.")
    print(f"The target, {target.name}, is {kind}.")
    for title, is_category in (("Numbers", False), ("Categories", True)):
        if names := [c.name for c in encoding.features if (c.values is not None) == is_category]:
            print(f"{title}: {', '.join(names)[:1000]}")
