"""Which data may be kept. Any other might draw something new each time that a sample is read."""

import sys
from typing import Any

from rungway.trainers.data.arrays import is_array

_PLAIN = (int, float, str, bytes, bool, type(None))
_SAMPLES_AT_ONCE = 256


def _kind_of(thing: Any) -> str | None:
    """Types count exactly, since a subclass may transform its samples."""
    if type(thing) in _PLAIN or is_array(thing):
        return "plain"
    if type(thing) in (tuple, list, dict):
        return type(thing).__name__
    if (numpy := sys.modules.get("numpy")) and isinstance(thing, numpy.generic):
        return "plain"
    if not (data := sys.modules.get("torch.utils.data")):
        return None
    if type(thing) is data.TensorDataset:
        return "plain" if all(map(is_array, thing.tensors)) else None
    if type(thing) is data.Subset:
        return "subset"
    return "opted in" if getattr(thing, "cacheable", False) is True else None


def _opted_in(thing: Any) -> list[Any] | None:
    """The data sets in it that are still to be decoded; None if a part may not be kept."""
    match _kind_of(thing):
        case "plain":
            return []
        case "opted in":
            return [thing]
        case "subset":
            return _opted_in(thing.dataset)
        case "tuple" | "list" | "dict":
            found: list[Any] = []
            for part in [*thing, *thing.values()] if type(thing) is dict else thing:
                if (inner := _opted_in(part)) is None:
                    return None
                found += inner
            return found
    return None


def held_form(loaded: Any, room: float) -> tuple[Any] | None:
    """`loaded` with its data sets decoded, in a tuple of one; None if it may not be kept."""
    if (found := _opted_in(loaded)) is None:
        return None
    datasets = {id(dataset): dataset for dataset in found if len(dataset)}
    if sum(len(d) * sum(c.nbytes for c in _columns(d, range(1))) for d in datasets.values()) > room:
        return None
    decoded = {key: _decode(dataset) for key, dataset in datasets.items()}
    return (_replaced(loaded, decoded) if decoded else loaded,)


def _replaced(thing: Any, decoded: dict[int, Any]) -> Any:
    match _kind_of(thing):
        case "subset":
            return type(thing)(_replaced(thing.dataset, decoded), thing.indices)
        case "tuple" | "list":
            return type(thing)(_replaced(part, decoded) for part in thing)
        case "dict":
            return {key: _replaced(part, decoded) for key, part in thing.items()}
    return decoded.get(id(thing), thing)


def _columns(dataset: Any, rows: range, like: list[Any] | None = None) -> list[Any]:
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
