"""How a table's columns become a model's inputs. A checkpoint stores this as `table.pt`.

An encoded row is compact: it holds each category as the place of its one-hot input, or as -1.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from torch import Tensor

from rungway.trainers.recipes.tables.cells import Kind


@dataclass(frozen=True)
class Column:
    """A number with its `mean` and `scale`, or a category with its `values`."""

    name: str
    kind: Kind
    values: tuple[str, ...] | None = None
    mean: float = 0.0
    scale: float = 1.0
    has_missing: bool = False
    """Whether it has an input that says that the cell is missing."""
    had_decimal_comma: bool = dataclasses.field(default=False, compare=False)
    """Whether a point marked thousands in the training table."""

    def scaled(self, numbers: Any) -> NDArray[np.float64]:
        scaled: NDArray[np.float64] = (numbers.to_numpy(False) - self.mean) / self.scale
        return scaled

    def places(self, texts: Any) -> NDArray[np.int64]:
        """Return each text's place among the `values`, or -1. A missing one follows them."""
        values = pa.array([*(self.values or ()), *[None] * self.has_missing], pa.string())
        places: NDArray[np.int64] = pc.index_in(texts, values).fill_null(-1).to_numpy()
        return places

    def is_like(self, other: "Column") -> bool:
        """Compare all but the rounding, which may differ between machines."""
        is_close = math.isclose(self.scale, other.scale, rel_tol=1e-6)
        is_close &= abs(self.mean - other.mean) <= 1e-6 * self.scale
        return is_close and self == dataclasses.replace(other, mean=self.mean, scale=self.scale)


@dataclass(frozen=True)
class Encoding:
    features: tuple[Column, ...]
    target: Column
    rows: tuple[int, int]
    """How many are for training, and how many for validation."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        features = tuple(Column(**each) for each in state["features"])
        return cls(features, Column(**state["target"]), state["rows"])

    def is_like(self, other: "Encoding") -> bool:
        pairs = zip((self.target, *self.features), (other.target, *other.features), strict=False)
        sizes = [(each.rows, len(each.features)) for each in (self, other)]
        return sizes[0] == sizes[1] and all(own.is_like(theirs) for own, theirs in pairs)

    @functools.cached_property
    def _dense(self) -> int:
        return sum(1 + each.has_missing for each in self.features if each.values is None)

    @functools.cached_property
    def input_size(self) -> int:
        categories = (each for each in self.features if each.values is not None)
        return self._dense + sum(len(each.values or ()) + each.has_missing for each in categories)

    @property
    def output_size(self) -> int:
        return len(self.target.values or [0])

    @property
    def sizes(self) -> dict[str, int]:
        """What a user's model function gets besides the trial's parameters."""
        return {"input_size": self.input_size, "output_size": self.output_size}

    @property
    def compact_size(self) -> int:
        return self._dense + sum(each.values is not None for each in self.features)

    def compact(self, columns: Mapping[str, Any]) -> NDArray[np.float32]:
        """Encode the features of some rows, whose cells are as `values_of` gives them."""
        dense, places, first = [], [], self._dense
        for each in self.features:
            if each.values is None:
                is_missing = np.isnan(scaled := each.scaled(columns[each.name]))
                dense += [np.where(is_missing, 0, scaled), is_missing][: 1 + each.has_missing]
            else:
                own = each.places(columns[each.name])
                places.append(np.where(own < 0, -1, first + own))
                first += len(each.values) + each.has_missing
        return np.stack([*dense, *places], 1, dtype=np.float32)

    def expand(self, compact: Tensor) -> Tensor:
        """Turn compact rows into inputs. A rare or unknown category sets none of its inputs."""
        if compact.shape[1] == self._dense:
            return compact
        inputs = compact.new_zeros(len(compact), self.input_size)
        inputs[:, : self._dense] = compact[:, : self._dense]
        places = compact[:, self._dense :].long()
        return inputs.scatter_add_(1, places.clamp(min=0), (places >= 0).to(inputs.dtype))

    def encode_targets(self, cells: Any) -> NDArray[Any]:
        return self.target.places(cells) if self.target.values else self.target.scaled(cells)

    def typed_targets(self, stored: Tensor) -> Tensor:
        """Return class labels, or a column of scaled numbers."""
        return stored.long() if self.target.values else stored[:, None]

    def unscaled(self, numbers: Tensor) -> Tensor:
        return numbers * self.target.scale + self.target.mean
