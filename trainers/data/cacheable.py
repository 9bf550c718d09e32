"""Decides which results of a loader can be cached, and decodes the data sets that opt in.

Any other data set might draw something new each time that a sample is read.
"""

import sys
from typing import Any

from rungway.trainers.data.arrays import is_array

_PLAIN = (int, float, str, bytes, bool, type(None))
_SAMPLES_AT_ONCE = 256


def _kind_of(value: Any) -> str | None:
    """Classify a value by its exact type, since a subclass may transform its samples."""
    if type(value) in _PLAIN or is_array(value):
        return "plain"
    if type(value) in (tuple, list, dict):
        return type(value).__name__
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        return "plain"
    if not (data := sys.modules.get("torch.utils.data")):
        return None
    if type(value) is data.TensorDataset:
        return "plain" if all(map(is_array, value.tensors)) else None
    if type(value) is data.Subset:
        return "subset"
    return "opted in" if getattr(value, "cacheable", False) is True else None


def _opted_in(value: Any) -> list[Any] | None:
    """Return the data sets in it that need decoding, or None if any part cannot be cached."""
    match _kind_of(value):
        case "plain":
            return []
        case "opted in":
            return [value]
        case "subset":
            return _opted_in(value.dataset)
        case "tuple" | "list" | "dict":
            found: list[Any] = []
            for part in [*value, *value.values()] if type(value) is dict else value:
                if (inner := _opted_in(part)) is None:
                    return None
                found += inner
            return found
    return None


def cached_form(loaded: Any, room: float) -> tuple[Any] | None:
    """Return `loaded` with its data sets decoded, in a tuple of one, or None if uncacheable."""
    if (found := _opted_in(loaded)) is None:
        return None
    datasets = {id(dataset): dataset for dataset in found if len(dataset)}
    if sum(len(d) * sum(c.nbytes for c in _columns(d, range(1))) for d in datasets.values()) > room:
        return None
    decoded = {key: _decode(dataset) for key, dataset in datasets.items()}
    return (_replaced(loaded, decoded) if decoded else loaded,)


def _replaced(value: Any, decoded: dict[int, Any]) -> Any:
    """Rebuild a value with its data sets replaced by their decoded versions."""
    match _kind_of(value):
        case "subset":
            return type(value)(_replaced(value.dataset, decoded), value.indices)
        case "tuple" | "list":
            return type(value)(_replaced(part, decoded) for part in value)
        case "dict":
            return {key: _replaced(part, decoded) for key, part in value.items()}
    return decoded.get(id(value), value)


def _columns(dataset: Any, rows: range, like: list[Any] | None = None) -> list[Any]:
    """Collate some samples into tensors, whose samples must have the shapes of those of `like`."""
    from torch.utils.data import default_collate

    samples, why = [dataset[row] for row in rows], ""
    try:
        columns = default_collate(samples)
    except (RuntimeError, TypeError) as error:
        columns, why = None, f" ({error})"
    if type(columns) is list and all(map(is_array, columns)):
        shapes = [[column.shape[1:] for column in each] for each in (columns, like or columns)]
        if shapes[0] == shapes[1]:
            return columns
    raise ValueError(
        f"{type(dataset).__name__} is `cacheable`, so its samples must be tuples of tensors or "
        f"numbers, all of one shape{why}"
    )


def _decode(dataset: Any) -> Any:
    """Read every sample of a data set into a `TensorDataset`."""
    from torch.utils.data import TensorDataset

    rows = range(len(dataset))
    tensors = [one.new_empty(len(rows), *one.shape[1:]) for one in _columns(dataset, rows[:1])]
    for start in rows[::_SAMPLES_AT_ONCE]:
        part = slice(start, start + _SAMPLES_AT_ONCE)
        for tensor, column in zip(tensors, _columns(dataset, rows[part], tensors), strict=True):
            tensor[part] = column
    decoded = TensorDataset(*tensors)
    if hasattr(dataset, "classes"):
        vars(decoded)["classes"] = list(dataset.classes)
    return decoded
