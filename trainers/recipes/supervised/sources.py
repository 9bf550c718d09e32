"""Where samples come from: tensors in memory, or a data set that is read sample by sample."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

Pair = tuple[Tensor, Tensor]
Decoder = Callable[[Tensor], Tensor]
"""Converts data that is stored in a smaller form than the model takes."""

_NOT_PAIRS = "each item of the recipe's data must be a pair: (input, target)"
_SHARE_OF_DEVICE = 1 / 3
_BATCHES_AHEAD = 4


def source_of(
    dataset: Any, decoders: tuple[Decoder, Decoder] | None, processes: int
) -> "TensorSource | DatasetSource":
    if not hasattr(dataset, "__getitem__") or not len(dataset):
        raise ValueError("the recipe's data must be two map-style data sets, neither empty")
    whole, rows = dataset, None
    while type(whole) is Subset:
        own = torch.as_tensor(whole.indices, dtype=torch.int64)
        own = own + (own < 0) * len(whole.dataset)  # type: ignore[arg-type]
        whole, rows = whole.dataset, own if rows is None else own[rows]
    if type(whole) is TensorDataset:
        return TensorSource(whole.tensors, rows, decoders, getattr(dataset, "classes", None))
    return DatasetSource(dataset, decoders, processes)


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
    ) -> None:
        if len(tensors) != 2:
            raise ValueError(_NOT_PAIRS)
        self.is_lasting = False
        """Whether other trials get this same source."""
        self.device: torch.device = tensors[0].device
        self._tensors = tuple(tensor.to(self.device) for tensor in tensors)
        self._rows = None if rows is None else rows.to(self.device)
        self._decoders = decoders
        self._classes = classes
        self._moved: TensorSource | None = None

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
        if self._moved is None and device.type != self.device.type:
            self._moved = self
            size = len(self) * sum(tensor[0].nbytes for tensor in self._tensors)
            if device.type == "cpu" or size < _SHARE_OF_DEVICE * torch.cuda.mem_get_info(device)[0]:
                own = (t if self._rows is None else t[self._rows] for t in self._tensors)
                tensors = tuple(tensor.to(device) for tensor in own)
                self._moved = TensorSource(tensors, None, self._decoders, self._classes)
        return self._moved or self

    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Pair:
        indices = indices.to(self.device)
        rows = indices if self._rows is None else self._rows.index_select(0, indices)
        return _decoded([tensor.index_select(0, rows) for tensor in self._tensors], self._decoders)

    def each(
        self, indices: Tensor, size: int, seed: tuple[int, ...], device: torch.device
    ) -> Iterator[Pair]:
        source = self.on(device)
        for batch in torch.split(indices.to(source.device), size):
            inputs, targets = source.take(batch)
            yield inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)

    def close(self) -> None:
        """Do nothing. The data stays cached for the next job."""


class DatasetSource(Dataset[Pair]):
    """A data set that loader processes read ahead.

    A thread would share the global random generators with the model.
    """

    is_lasting = False
    device = torch.device("cpu")

    def __init__(
        self, dataset: Any, decoders: tuple[Decoder, Decoder] | None, processes: int
    ) -> None:
        self._dataset = dataset
        self._decoders = decoders
        self._processes = processes
        self._requests: list[tuple[list[int], tuple[int, ...]]] = []
        self._loader: DataLoader[Pair] | None = None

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

    def __getitem__(self, request: tuple[list[int], tuple[int, ...]]) -> Pair:
        indices, seed = request
        # Otherwise dropout would continue from a sample's seed, and repeat its draws.
        with torch.random.fork_rng(devices=[]):
            batch = default_collate([self._sample(index, seed) for index in indices])
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ValueError(_NOT_PAIRS)
        return _decoded(batch, self._decoders)

    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Pair:
        return self[indices.tolist(), seed]

    def each(
        self, indices: Tensor, size: int, seed: tuple[int, ...], device: torch.device
    ) -> Iterator[Pair]:
        self._requests[:] = [(batch.tolist(), seed) for batch in torch.split(indices, size)]
        pairs = self._ahead(device) if self._processes else map(self.__getitem__, self._requests)
        for inputs, targets in pairs:
            yield inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)

    def _ahead(self, device: torch.device) -> Iterator[Pair]:
        if self._loader is None:
            self._loader = DataLoader(
                self,
                batch_size=None,
                sampler=self._requests,
                num_workers=self._processes,
                multiprocessing_context="fork",
                persistent_workers=True,
                prefetch_factor=_BATCHES_AHEAD,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # Otherwise it draws from the model's generator.
            )
        return iter(self._loader)

    def on(self, device: torch.device) -> "DatasetSource":
        return self

    def close(self) -> None:
        self._loader = None  # This stops the loader processes.
