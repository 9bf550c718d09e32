"""Splitting a table into training and validation rows, and fitting its encoding to the first."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from rungway.trainers.recipes.tables.cells import ColumnType, refuse_totals, survey, values_of
from rungway.trainers.recipes.tables.encoding import Column, Encoding
from rungway.trainers.recipes.tables.files import Chunk, TableError, TableFiles

MOST_VALUES = 100
"""The most values of a category that get an input each."""
MOST_CLASSES, MOST_IMPLIED_CLASSES = 10_000, 20
_HELD_OUT = 5  # one row in so many
_MOST_COUNTED = 50_000


@dataclass(frozen=True)
class TableSettings:
    target: str
    ignore: Sequence[str]
    categorical: Sequence[str]
    is_class: bool | None
    """Whether the target is a class. With None, its values decide."""


class Fitted(NamedTuple):
    encoding: Encoding
    types: dict[str, ColumnType]
    warnings: list[str]


def is_held_out(first: int, count: int, seed: int) -> NDArray[np.bool_]:
    """Pick one of every five consecutive rows. It does not depend on how the rows are chunked."""
    groups, places = np.divmod(np.arange(first, first + count, dtype=np.uint64), _HELD_OUT)
    mixed = (groups + np.uint64(seed % 2**32 << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((mixed >> np.uint64(32)) % _HELD_OUT == places)


class _Numbers:
    """The mean and the spread of a column, merged chunk by chunk as by Chan et al."""

    def __init__(self) -> None:
        self.count, self.missing, self.mean, self._squares = 0, 0, 0.0, 0.0
        self._low, self._high = math.inf, -math.inf

    def add(self, cells: Any) -> None:
        self.missing += cells.null_count
        if count := len(numbers := cells.drop_null().to_numpy()):
            shift, total = float(numbers.mean()) - self.mean, self.count + count
            self._squares += float(numbers.var()) * count + shift**2 * self.count * count / total
            self.mean, self.count = self.mean + shift * count / total, total
            self._low, self._high = min(self._low, numbers.min()), max(self._high, numbers.max())

    def column(self, name: str, type: ColumnType) -> Column | None:
        if self._low >= self._high and not (self.count and self.missing):
            return None
        scale = math.sqrt(self._squares / self.count) if self._low < self._high else 1.0
        return Column(name, type.kind, None, self.mean, scale, bool(self.missing))


class _Categories:
    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()

    def add(self, cells: Any) -> None:
        found = pc.value_counts(cells)
        values, counts = (found.field(key).to_pylist() for key in ("values", "counts"))
        self.counts.update(dict(zip(values, counts, strict=True)))
        if len(self.counts) > _MOST_COUNTED:  # It is a column of ids, or nearly so.
            self.counts = Counter(dict(self.counts.most_common(_MOST_COUNTED // 2)))

    def column(self, name: str, type: ColumnType) -> Column | None:
        repeated = [(-n, value) for value, n in self.counts.items() if n > 1 and value is not None]
        values = sorted(value for _, value in sorted(repeated)[:MOST_VALUES])
        if not values or len(self.counts) == 1:
            return None
        return Column(name, type.kind, tuple(values), has_missing=None in self.counts)


class SplitTable:
    """A table's rows that have a target, each for training or for validation."""

    def __init__(self, locations: Sequence[str], settings: TableSettings, seed: int) -> None:
        """A second location has the validation rows. Otherwise `seed` picks them from the first."""
        self._tables = list(map(TableFiles, locations))
        self._settings, self._seed, self._name = settings, seed, self._tables[0].name
        self._unlabelled = 0

    def rows(self, types: dict[str, ColumnType]) -> Iterator[tuple[dict[str, Any], NDArray[Any]]]:
        """Yield the cells of some rows by column, and whether each row is for validation."""
        count = self._unlabelled = 0
        for number, chunk in self._chunks(types):
            columns = {name: values_of(chunk, name, type) for name, type in types.items()}
            if (targets := columns[self._settings.target]).null_count:
                self._unlabelled += targets.null_count
                columns = {
                    name: cells.filter(targets.is_valid()) for name, cells in columns.items()
                }
            size = len(targets) - targets.null_count
            is_given = len(self._tables) > 1
            yield (
                columns,
                np.full(size, number > 0) if is_given else is_held_out(count, size, self._seed),
            )
            count += size

    def _chunks(self, names: Collection[str]) -> Iterator[tuple[int, Chunk]]:
        for number, table in enumerate(self._tables):
            for chunk in table.chunks(list(dict.fromkeys([self._settings.target, *names]))):
                chunk.require(names)
                yield number, chunk

    def _types(self) -> dict[str, ColumnType | None]:
        settings = self._settings
        named = [settings.target, *settings.ignore, *settings.categorical]
        if (first := next(self._tables[0].chunks(named), None)) is None:
            raise TableError(f"{self._name} has no rows")
        first.require(named)
        # In this order, the model is the same however the file's columns are arranged.
        names = sorted(first.columns.keys() - set(settings.ignore), key=str.casefold)
        last = [first]

        def chunks() -> Iterator[Chunk]:
            for _, chunk in self._chunks(names):
                last[0] = chunk
                yield chunk

        categorical = [*settings.categorical, *[settings.target] * bool(settings.is_class)]
        types = survey(chunks(), names, categorical)
        refuse_totals(last[0], types)
        return types

    def fit(self) -> Fitted:
        surveyed, target = self._types(), self._settings.target
        types = {name: type for name, type in surveyed.items() if type}
        if target not in types:
            raise TableError(f"{self._name}: the target {target!r} is empty in every row")
        if types[target].kind == "number":  # It is read as numbers until its values have decided.
            was_category = types[target].is_category
            types[target] = types[target]._replace(is_category=False)
        else:
            was_category = True
        totals = {n: _Categories() if type.is_category else _Numbers() for n, type in types.items()}
        labels, rows = _Categories(), np.zeros(2, int)
        for columns, is_validation in self.rows(types):
            rows += np.bincount(is_validation, minlength=2)
            if len(labels.counts) <= MOST_CLASSES:
                labels.add(columns[target])
            for name, cells in columns.items():
                totals[name].add(cells.filter(~is_validation))
        if not rows.all():
            raise TableError(f"{self._name} has too few rows with a target to validate on some")
        found = {name: total.column(name, types[name]) for name, total in totals.items()}
        if (as_fitted := found.pop(target)) is None and len(labels.counts) < 2:
            raise TableError(f"{self._name}: the target {target!r} has only one value")
        warnings: list[str] = []
        label = self._target(types[target], was_category, labels, as_fitted, warnings)
        types[target] = types[target]._replace(is_category=label.values is not None)
        features = tuple(
            replace(each, had_decimal_comma=types[each.name].form == "comma")
            for each in filter(None, found.values())
        )
        if not features:
            raise TableError(f"{self._name} has no column to learn from, besides the target")
        used = {target, *(each.name for each in features)}
        if unused := [name for name in surveyed if name not in used]:
            warnings.append(
                f"these columns are left out, as they are constant or no value of theirs repeats: "
                f"{', '.join(unused)[:300]}"
            )
        if self._unlabelled:
            warnings.append(f"rows with no {target} are left out: {self._unlabelled:,} of them")
        encoding = Encoding(features, label, (int(rows[0]), int(rows[1])))
        return Fitted(encoding, {name: types[name] for name in types if name in used}, warnings)

    def _target(
        self,
        type: ColumnType,
        was_category: bool,
        labels: _Categories,
        as_fitted: Column | None,
        warnings: list[str],
    ) -> Column:
        """Decide between a class and a number. The classes are those of all rows."""
        name, is_class, values = (
            self._settings.target,
            self._settings.is_class,
            sorted(labels.counts),
        )
        problem = f"{self._name}: the target {name!r}"
        if type.kind == "time" or (type.kind != "number" and is_class is False):
            raise TableError(f"{problem} is a {type.kind} column, and its loss needs numbers")
        if type.kind == "number":
            are_whole = all(value.is_integer() for value in values)
            is_listed = name in self._settings.categorical
            if is_class and not (are_whole or is_listed):
                fix = "rank by val_loss with `loss: mse`, or list it under `categorical`"
                raise TableError(f"{problem} has fractions, so it is no class; {fix}")
            if is_class is None:
                is_class = was_category or (are_whole and len(values) <= MOST_IMPLIED_CLASSES)
                if are_whole and not was_category and 2 < len(values) <= MOST_VALUES:
                    taken, other = ("classes", "mse") if is_class else ("a number", "cross_entropy")
                    warnings.append(
                        f"{name} has {len(values)} whole values, and is read as {taken}; if that "
                        f"is wrong, set `loss: {other}`"
                    )
            if not is_class:
                if as_fitted is None:
                    raise TableError(f"{problem} has only one value in the training rows")
                return as_fitted
            values = pc.cast(values, "string").to_pylist()
        if len(values) > MOST_CLASSES:
            raise TableError(f"{problem} has over {MOST_CLASSES:,} classes")
        if len(spellings := Counter(value.casefold() for value in values)) < len(values):
            twice = [value for value in values if spellings[value.casefold()] > 1]
            warnings.append(f"{name} has classes that differ only in case: {', '.join(twice[:6])}")
        return Column(name, type.kind, tuple(values))
