"""Where samples come from: tensors in memory, or a data set that is read sample by sample."""

import functools
import random
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from rungway.trainers.common.memory import device_share
from rungway.trainers.parallel.batches import Batch, as_plain
from rungway.trainers.parallel.devices import BATCHES_AHEAD, Pair, read_ahead, upload, upload_batch
from rungway.trainers.parallel.task import Pairs

Decoder = Callable[[Tensor], Tensor]
"""Converts data that is stored in a smaller form than the model takes."""
Collate = Callable[[list[Any]], Any]

_NOT_PAIRS = "each item of the recipe's data must be a pair, (input, target), or a dict"
_SHARE_OF_DEVICE = 1 / 3
_on_device: "weakref.WeakSet[TensorSource]" = weakref.WeakSet()
"""The copies of sources that this process holds on its GPU."""


class Source(Hashable, Protocol):
    """Samples by their indices. `seed` is that of the epoch, or empty outside of training."""

    is_lasting: bool
    device: torch.device

    def __len__(self) -> int: ...
    @property
    def class_count(self) -> int: ...
    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Batch: ...
    def each(
        self, parts: Sequence[Tensor], seed: tuple[int, ...], device: torch.device
    ) -> Pairs: ...
    def on(self, device: torch.device) -> "Source": ...
    def leave_device(self) -> None: ...
    def close(self) -> None: ...


def source_of(
    dataset: Any,
    decoders: tuple[Decoder, Decoder] | None,
    processes: int,
    gpus: float = 1,
    collate: Collate | None = None,
) -> Source:
    if not hasattr(dataset, "__getitem__") or not len(dataset):
        raise ValueError("the recipe's data must be two map-style data sets, neither empty")
    whole, rows = dataset, None
    while type(whole) is Subset:
        own = torch.as_tensor(whole.indices, dtype=torch.int64)
        own = own + (own < 0) * len(whole.dataset)  # type: ignore[arg-type]
        whole, rows = whole.dataset, own if rows is None else own[rows]
    if type(whole) is TensorDataset and not collate:
        return TensorSource(whole.tensors, rows, decoders, getattr(dataset, "classes", None), gpus)
    return DatasetSource(dataset, decoders, processes, collate)


def _with_tensors(item: Any) -> Any:
    """Turn a dict's lists of numbers into tensors, since default_collate would transpose them."""
    if not isinstance(item, Mapping):
        return item
    arrays = {key: np.asarray(value) for key, value in item.items() if isinstance(value, list)}
    return {**item, **{key: each for key, each in arrays.items() if each.dtype.kind in "bif"}}


def _stacked(items: list[Any]) -> Any:
    if isinstance(first := items[0], Mapping):
        items = list(map(_with_tensors, items))
    elif isinstance(first, tuple | list) and first and isinstance(first[0], Mapping):
        items = [tuple(map(_with_tensors, item)) for item in items]
    try:
        return default_collate(items)
    except RuntimeError as error:
        if "equal size" not in str(error) and "not resizable" not in str(error):
            raise
        raise ValueError(
            f"the items of a batch differ in shape ({error}); give the recipe a `collate` "
            "function that pads them"
        ) from None


def is_pair(batch: Batch) -> bool:
    """Whether a batch is one tensor of inputs and one of targets."""
    return isinstance(batch, tuple | list) and all(isinstance(part, Tensor) for part in batch)


def _decoded(pair: Any, decoders: tuple[Decoder, Decoder] | None) -> Pair:
    return (decoders[0](pair[0]), decoders[1](pair[1])) if decoders else (pair[0], pair[1])


class TensorSource:
    """Samples that are rows of two tensors in memory."""

    def __init__(
        self,
        tensors: tuple[Tensor, ...],
        rows: Tensor | None,
        decoders: tuple[Decoder, Decoder] | None,
        classes: Any,
        gpus: float = 1,
    ) -> None:
        """Wrap the tensors. `gpus` is the worker's share of its GPU."""
        if len(tensors) != 2:
            raise ValueError(_NOT_PAIRS)
        self.is_lasting = False
        """Whether other trials get this same source."""
        self.device: torch.device = tensors[0].device
        self._tensors = tuple(tensor.to(self.device) for tensor in tensors)
        self._rows = None if rows is None else rows.to(self.device)
        self._decoders = decoders
        self._classes = classes
        self._gpus = gpus
        self._moved: TensorSource | None = None
        self._has_no_room = False

    def __len__(self) -> int:
        return len(self._tensors[0] if self._rows is None else self._rows)

    @functools.cached_property
    def class_count(self) -> int:
        if self._classes is not None:
            return len(self._classes)
        labels = self._tensors[1]
        return int((labels if self._rows is None else labels[self._rows]).max()) + 1

    def on(self, device: torch.device) -> "TensorSource":
        """Return a copy on the device, kept for later trials, or itself if there is no room."""
        if device.type == self.device.type or self._has_no_room:
            return self
        if self._moved is None:
            if device.type == "cuda" and self._bytes > self._room(device):
                self._has_no_room = True
                return self
            own = (t if self._rows is None else t[self._rows] for t in self._tensors)
            tensors = tuple(tensor.to(device) for tensor in own)
            self._moved = TensorSource(tensors, None, self._decoders, self._classes)
            if device.type == "cuda":
                _on_device.add(self._moved)
        return self._moved

    @property
    def _bytes(self) -> int:
        return len(self) * sum(tensor[0].nbytes for tensor in self._tensors)

    def _room(self, device: torch.device) -> float:
        """Return the bytes that one more copy may take, within one budget for all of them."""
        budget = _SHARE_OF_DEVICE * device_share(self._gpus)
        held = sum(source._bytes for source in _on_device)
        return min(budget - held, _SHARE_OF_DEVICE * torch.cuda.mem_get_info(device)[0])

    def leave_device(self) -> None:
        """Free the copy that `on` made."""
        self._moved, self._has_no_room = None, False

    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Pair:
        indices = upload(indices, self.device)
        rows = indices if self._rows is None else self._rows.index_select(0, indices)
        return _decoded([tensor.index_select(0, rows) for tensor in self._tensors], self._decoders)

    def each(self, parts: Sequence[Tensor], seed: tuple[int, ...], device: torch.device) -> Pairs:
        if device.type == "cuda" and self.device.type == "cpu":
            yield from read_ahead(self.take, parts, device)
        elif parts:
            indices = upload(torch.cat(list(parts)), self.device)
            for part in torch.split(indices, [len(part) for part in parts]):
                yield upload_batch(self.take(part), device)

    def close(self) -> None:
        """Free the copy on the device, unless the next job may use it."""
        if not self.is_lasting:
            self.leave_device()


class DatasetSource(Dataset[Batch]):
    """A data set that loader processes read ahead.

    A thread would share the global random generators with the model.
    """

    is_lasting = False
    device = torch.device("cpu")

    def __init__(
        self,
        dataset: Any,
        decoders: tuple[Decoder, Decoder] | None,
        processes: int,
        collate: Collate | None = None,
    ) -> None:
        self.collate = collate
        self._dataset = dataset
        self._decoders = decoders
        self._processes = processes
        self._requests: list[tuple[list[int], tuple[int, ...]]] = []
        self._loader: DataLoader[Batch] | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    @functools.cached_property
    def class_count(self) -> int:
        if hasattr(self._dataset, "classes"):
            return len(self._dataset.classes)
        return (
            max(
                int(self.take(part, ())[1].max())
                for part in torch.split(torch.arange(len(self)), 128)
            )
            + 1
        )

    def _sample(self, index: int, seed: tuple[int, ...]) -> Any:
        """Load a sample under its own seed, so that every rank and process augments it alike."""
        own = hash((*seed, index)) % 2**32
        random.seed(own)
        np.random.seed(own)
        torch.default_generator.manual_seed(own)
        return self._dataset[index]

    def __getitem__(self, request: tuple[list[int], tuple[int, ...]]) -> Batch:
        indices, seed = request
        # Otherwise dropout would continue from a sample's seed, and repeat its draws.
        with torch.random.fork_rng(devices=[]):
            batch = (self.collate or _stacked)([self._sample(index, seed) for index in indices])
        if isinstance(batch, Mapping):
            return as_plain(batch)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            wrong = f"`collate` must return (inputs, targets) or a dict, not {batch!r:.60}"
            raise ValueError(wrong if self.collate else _NOT_PAIRS)
        pair = _decoded(batch, self._decoders)
        return pair if is_pair(pair) else as_plain(pair)

    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Batch:
        return self[indices.tolist(), seed]

    def each(self, parts: Sequence[Tensor], seed: tuple[int, ...], device: torch.device) -> Pairs:
        self._requests[:] = [(part.tolist(), seed) for part in parts]
        is_ahead = self._processes and parts  # A middle stage reads nothing, and needs no process.
        for pair in self._ahead(device) if is_ahead else map(self.__getitem__, self._requests):
            yield upload_batch(pair, device)

    def _ahead(self, device: torch.device) -> Iterator[Batch]:
        if self._loader is None:
            self._loader = DataLoader(
                self,
                batch_size=None,
                collate_fn=lambda batch: batch,  # The default would turn tuples into lists.
                sampler=self._requests,
                num_workers=self._processes,
                multiprocessing_context="fork",
                persistent_workers=True,
                prefetch_factor=BATCHES_AHEAD,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # Otherwise it draws from the model's generator.
            )
        return iter(self._loader)

    def on(self, device: torch.device) -> "DatasetSource":
        return self

    def leave_device(self) -> None:
        """Do nothing, since it keeps no copy there."""

    def close(self) -> None:
        self._loader = None  # This stops the loader processes.
