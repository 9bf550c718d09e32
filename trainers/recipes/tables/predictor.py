"""Predicting from a raw table, with a checkpoint of `data: table`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.common import randomness
from rungway.trainers.common.errors import LoadError
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.task import logits_of
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.tables.cells import ColumnType, is_typed, survey, values_of
from rungway.trainers.recipes.tables.encoding import Column, Encoding
from rungway.trainers.recipes.tables.files import (
    Chunk,
    TableError,
    TableFiles,
    chunks_in_memory,
)
from rungway.wire import Params

_BATCH = 4096


class Predictor:
    """A trained model, with the scaling and the categories of the table that it was trained on."""

    def __init__(
        self, checkpoint: str | os.PathLike[str], model: Callable[[Params], nn.Module] | None = None
    ) -> None:
        """Load a checkpoint's folder. `model` is your model function, if it cannot be imported."""
        saved = SavedState(Path(checkpoint))
        if "table" not in saved.objects:
            raise LookupError("this checkpoint was not trained with `data: table`")
        state, weights = saved.load("table"), saved.load("model")
        self._encoding = encoding = Encoding.from_state(state["encoding"])
        with randomness.seeded(0):  # The caller's generators stay as they are.
            if model or ":" in state["model"]:
                built = (model or _imported(state["model"]))(state["params"] | encoding.sizes)
            else:
                shape = [encoding.input_size]
                built = build_model(state["model"], state["params"], shape, encoding.output_size)
        is_wide = any(getattr(each, "dtype", None) == torch.float64 for each in weights.values())
        self._dtype = torch.float64 if is_wide else torch.float32
        self.model: nn.Module = built.to(self._dtype).eval()
        self.model.load_state_dict(weights)
        self.classes = _labels(encoding.target)
        """The classes, in the order of `probabilities`. None if the target is a number."""

    def predict(self, table: Any) -> NDArray[Any]:
        """Return each row's class or number. `table` is a path, a URL, or a table in memory."""
        outputs = self._outputs(table)
        if self.classes is None:
            return self._encoding.unscaled(outputs[:, 0].double()).numpy()
        labels: NDArray[Any] = self.classes[outputs.argmax(1).numpy()]
        return labels

    def probabilities(self, table: Any) -> NDArray[Any]:
        """Return each row's probability of each class."""
        if self.classes is None:
            raise TypeError(f"{self._encoding.target.name} is a number, and has no classes")
        return self._outputs(table).softmax(1).numpy()

    @torch.no_grad()
    def _outputs(self, table: Any) -> torch.Tensor:
        encoding = self._encoding
        types = self._types(table)
        outputs = [torch.empty(0, encoding.output_size, dtype=self._dtype)]
        for chunk in self._chunks(table):
            columns = {name: values_of(chunk, name, type) for name, type in types.items()}
            for each in encoding.features:
                if each.kind == "text" and is_typed(chunk.columns[each.name]):
                    _require_known(chunk, each, columns[each.name])
            for rows in torch.split(torch.from_numpy(encoding.compact(columns)), _BATCH):
                logits = logits_of(self.model(encoding.expand(rows).to(self._dtype)))
                assert logits is not None
                outputs.append(logits.reshape(len(rows), -1))
        return torch.cat(outputs)

    def _chunks(self, table: Any) -> Iterator[Chunk]:
        names = [each.name for each in self._encoding.features]
        is_path = isinstance(table, str | os.PathLike)
        files = TableFiles(os.fspath(table)) if is_path else None
        for chunk in files.chunks(names) if files else chunks_in_memory(table, names):
            chunk.require(names)
            yield chunk

    def _types(self, table: Any) -> dict[str, ColumnType]:
        """Read each column as it was read in training. Only how numbers are written may differ."""
        features = self._encoding.features
        found = survey(
            self._chunks(table),
            [each.name for each in features if each.kind != "text"],
            had_decimal_comma=[each.name for each in features if each.had_decimal_comma],
        )
        types = {}
        for each in features:
            own = found.get(each.name) or ColumnType(each.kind)
            if own.kind != each.kind:
                raise TableError(
                    f"{each.name!r} was a {each.kind} column in training, and is a {own.kind} "
                    "column here"
                )
            types[each.name] = own._replace(is_category=each.values is not None)
        return types


def _require_known(chunk: Chunk, column: Column, texts: Any) -> None:
    """Raise if a cell may have been changed by its reader, as pandas turns 01234 into 1234."""
    is_unknown = (column.places(texts) < 0) & texts.is_valid().to_numpy(False)
    if is_unknown.any():
        at = int(is_unknown.argmax())
        raise TableError(
            f"{chunk.place(at)}: {column.name!r} was text in training, and {texts[at].as_py()} is "
            "not text; read that column as text, as with pandas' `dtype=str`"
        )


def _imported(reference: str) -> Callable[[Params], nn.Module]:
    try:
        return resolve(reference)
    except LoadError:
        raise LookupError(f"{reference} cannot be imported here; pass it as `model`") from None


def _labels(target: Column) -> NDArray[Any] | None:
    """Return the classes with the type that they had in the table."""
    if target.values is None:
        return None
    texts = np.array(target.values)
    if target.kind != "number":
        return np.asarray(texts == "true") if target.kind == "boolean" else texts
    numbers = texts.astype(float)
    return numbers if (numbers % 1).any() else numbers.astype(int)
