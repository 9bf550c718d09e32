"""Batches as a data loader gives them: a dict, a tuple or a tensor, with the samples first."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import (
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
)

from rungway.trainers.parallel.layout import LayoutError

Batch = Any
_ARRAYS = (Tensor, np.ndarray)
_CORNER_PIXELS = 256


def as_plain(batch: Batch) -> Batch:
    """Turn mappings of other classes, such as a tokenizer's output, into dicts."""
    return tree_map(
        lambda leaf: as_plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf,
        batch,
    )


def open_dataclasses(outputs: Any) -> Any:
    """Register the dataclasses among a model's outputs with torch, so their tensors are found."""
    kinds = {type(leaf) for leaf in tree_leaves(outputs) if dataclasses.is_dataclass(type(leaf))}
    for kind in kinds:
        register_pytree_node(kind, _fields_of, functools.partial(_from_fields, kind))
    return open_dataclasses(outputs) if kinds else outputs


def _fields_of(value: Any) -> tuple[list[Any], list[str]]:
    names = [field.name for field in dataclasses.fields(value)]
    return [getattr(value, name) for name in names], names


def _from_fields(kind: type, values: Iterable[Any], names: list[str]) -> Any:
    made: Any = object.__new__(kind)  # Its __post_init__ has run already.
    for name, value in zip(names, values, strict=True):
        object.__setattr__(made, name, value)
    return made


def arguments(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword arguments that the model gets for a batch."""
    given = batch[0] if isinstance(batch, tuple | list) else batch
    return ((), dict(given)) if isinstance(given, Mapping) else ((given,), {})


def tensors_of(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], batch: Batch) -> Batch:
    return tree_map_only(Tensor, change, batch)


def count_samples(batch: Batch) -> int:
    """Return the length of the first tensor, not counting those of length 1 that broadcast."""
    lengths = [len(tensor) for tensor in tensors_of(batch) if tensor.ndim]
    if not lengths:
        raise TypeError(
            f"a batch must be a dict, a tuple or a tensor, and hold a tensor; got {batch!r:.80}"
        )
    return next((length for length in lengths if length != 1), 1)


def take(batch: Batch, indices: Tensor) -> Batch:
    """Return some samples of a batch. Consecutive ones are a view of it."""
    samples, wanted = count_samples(batch), indices.tolist()
    if wanted == list(range(samples)):
        return batch
    run = range(wanted[0], wanted[0] + len(wanted))
    index = slice(run.start, run.stop) if wanted == list(run) else wanted

    def is_column(part: Any) -> bool:
        """Whether it lists one plain value for each sample, as default_collate does for text."""
        is_listed = isinstance(part, list | tuple) and part is not batch and len(part) == samples
        return is_listed and not any(isinstance(leaf, _ARRAYS) for leaf in tree_leaves(part))

    def cut(part: Any) -> Any:
        if is_column(part):
            return [part[at] for at in wanted]
        if not isinstance(part, _ARRAYS) or part.ndim == 0 or len(part) == 1 != samples:
            return part
        if len(part) != samples:
            raise LayoutError(
                f"a batch of {samples} samples holds a tensor of shape {tuple(part.shape)}, so it "
                "cannot be split; put the samples first in every tensor, or use only `layer` and "
                "`tensor` with one micro-batch"
            )
        return part[index]

    return tree_map(cut, batch, is_leaf=is_column)


def can_split(batch: Batch) -> bool:
    """Whether each of its tensors has the samples first, or broadcasts over them."""
    return all(t.shape[:1] in ((), (1,), (count_samples(batch),)) for t in tensors_of(batch))


def first_samples(batch: Batch, *numbers: int) -> Batch:
    """Return the samples with these numbers, going round if the batch is too short."""
    return take(batch, torch.tensor(numbers) % count_samples(batch))


def is_image(tensor: Any) -> bool:
    """Whether a model's input is a batch of images."""
    return isinstance(tensor, Tensor) and tensor.ndim == 4 and tensor.is_floating_point()


def image_of(batch: Batch) -> Tensor | None:
    """Return the first of the model's inputs that is a batch of images."""
    return next(filter(is_image, tree_leaves(arguments(batch))), None)


def cropped(batch: Batch) -> Batch:
    """Return a corner of a batch of huge images, or any other batch itself.

    The corner's size halves as the whole's does, so a model pads and crops it in the same places.
    """
    if (image := image_of(batch)) is None or max(size := image.shape[2:]) < 2 * _CORNER_PIXELS:
        return batch
    rows, columns = (min(n, _CORNER_PIXELS + n % _CORNER_PIXELS) for n in size)
    return map_tensors(lambda t: t[..., :rows, :columns] if t.shape[-2:] == size else t, batch)


def _outline(batch: Batch, describe: Callable[[Tensor], Hashable]) -> Hashable:
    def is_leaf(part: Any) -> bool:
        return not tensors_of(part)

    leaves, structure = tree_flatten(batch, is_leaf=is_leaf)
    described = (describe(leaf) if isinstance(leaf, Tensor) else leaf is None for leaf in leaves)
    return str(structure), *described


def structure_of(batch: Batch, with_sizes: bool = True) -> Hashable:
    """Describe what may decide a model's path: the keys, the types, and the size of images."""
    return _outline(
        batch, lambda t: (t.dtype, t.shape[1:] if with_sizes and is_image(t) else t.ndim)
    )


def shapes_of(batch: Batch) -> Hashable:
    """Describe the keys, types and shapes of a batch, but not its number of samples."""
    first = int(can_split(batch))
    return _outline(batch, lambda tensor: (tensor.dtype, tensor.shape[first:]))
