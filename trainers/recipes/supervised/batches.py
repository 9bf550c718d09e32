"""Batches from any map-style data set of (input, target) pairs or of dicts."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rungway.trainers.parallel.batches import Batch, map_tensors
from rungway.trainers.parallel.devices import Pair, upload
from rungway.trainers.parallel.task import Epoch, Pairs
from rungway.trainers.recipes.supervised.augmentation import augment, draw_augmentations
from rungway.trainers.recipes.supervised.preprocessing import Preprocessing
from rungway.trainers.recipes.supervised.sources import DatasetSource, Source, is_pair


class EpochOrder(NamedTuple):
    """All that is random in an epoch's data."""

    indices: Tensor
    draws: Tensor | None
    """The draw that decides each sample's augmentation, by its index."""


class Batches:
    """Cuts a source into shuffled, augmented batches."""

    def __init__(
        self,
        source: Source,
        size: int,
        dtype: torch.dtype,
        augmentations: Sequence[str] = (),
    ) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"batch_size must be a whole number of 1 or more, not {size!r}")
        self.source = source
        self.size = size
        self.is_loaded_whole = isinstance(source, DatasetSource) and source.collate is not None
        """Whether every rank loads whole batches, since a share might be padded otherwise."""
        self.arrange: Callable[[Batch], Batch] = lambda batch: batch
        """Turns a dict into the pair of what the model takes and the rest."""
        self.preprocessing = Preprocessing()
        self._waited = 0.0
        self._dtype = dtype
        self._augmentations = augmentations

    def order(self, seed: int, epoch: int) -> EpochOrder:
        """Shuffle the data.

        The order depends only on the seed and the epoch, so it needs no saving.
        """
        # A CPU generator reads only 32 bits of its seed, so the two are mixed, not joined.
        generator = torch.Generator().manual_seed((seed + epoch * 0x9E3779B1) % 2**32)
        indices = torch.randperm(len(self.source), generator=generator)
        draws = draw_augmentations(len(indices), generator) if self._augmentations else None
        return EpochOrder(indices, draws)

    def in_order(self) -> Epoch:
        return self._epoch(EpochOrder(torch.arange(len(self.source)), None), ())

    def shuffled(self, seed: int, epoch: int) -> Epoch:
        return self._epoch(self.order(seed, epoch), (seed, epoch))

    def _epoch(
        self, order: EpochOrder, seed: tuple[int, ...], batches: Sequence[Tensor] = ()
    ) -> Epoch:
        load = functools.partial(self._load, order, seed)
        stream = functools.partial(self._stream, order, seed)
        return Epoch(batches or torch.split(order.indices, self.size), load, seed, stream=stream)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def prepare(self, batch: Batch, draws: Tensor | None = None) -> Batch:
        if not is_pair(batch):
            if self._augmentations:
                raise ValueError(
                    "`augment` needs items of (image, target); augment a dict yourself"
                )
            return self.arrange(map_tensors(self._cast, batch))
        inputs, targets = map(self._cast, batch)
        if draws is not None:
            inputs = augment(inputs, upload(draws, inputs.device), self._augmentations)
        return inputs, targets

    def _load(self, order: EpochOrder, seed: tuple[int, ...], indices: Tensor) -> Batch:
        began = time.perf_counter()
        draws = None if order.draws is None else order.draws[indices]
        pair = self.prepare(self.source.take(indices, seed), draws)
        self._waited += time.perf_counter() - began
        return pair

    def _stream(
        self,
        order: EpochOrder,
        seed: tuple[int, ...],
        parts: Sequence[Tensor],
        device: torch.device,
        may_keep: bool,
    ) -> Pairs:
        began = time.perf_counter()
        source = self.source.on(device) if may_keep else self.source
        with contextlib.closing(source.each(parts, seed, device)) as pairs:
            for indices, pair in zip(parts, pairs, strict=True):
                pair = self.prepare(pair, None if order.draws is None else order.draws[indices])
                self._waited += time.perf_counter() - began
                yield pair
                began = time.perf_counter()

    def side_by_side(
        self, epochs: Sequence[tuple[int, int]], device: torch.device
    ) -> Iterator[Pair]:
        """Yield the batches of several trials' (seed, epoch), each as (trial, sample, ...)."""
        began, source = time.perf_counter(), self.source.on(device)
        orders = [self.order(*epoch) for epoch in epochs]
        indices = torch.stack([order.indices for order in orders])
        parts = [part.reshape(-1) for part in torch.split(indices, self.size, 1)]
        drawn = [order.draws[order.indices] for order in orders if order.draws is not None]
        draws = torch.split(upload(torch.stack(drawn), device), self.size, 1) if drawn else None
        for batch, pair in enumerate(source.each(parts, (), device)):
            inputs, targets = self.prepare(pair, draws[batch].reshape(-1) if draws else None)
            self._waited += time.perf_counter() - began
            sizes = (len(epochs), -1)
            yield torch.unflatten(inputs, 0, sizes), torch.unflatten(targets, 0, sizes)
            began = time.perf_counter()

    def sample(self, count: int) -> Batch:
        """Return samples from all over the data, to try a model on."""
        return self.prepare(self.source.take(torch.arange(count) * len(self.source) // count))

    def peek(self, count: int) -> Batch:
        """Return the first samples on the host, through a loader process if there are any.

        A file that the data set opened here would be shared by the processes forked later.
        """
        indices = torch.arange(min(count, len(self.source)))
        (batch,) = self.source.each([indices], (), torch.device("cpu"))
        if isinstance(self.source, DatasetSource):
            self.source.close()
        return self.prepare(batch)

    def take_wait(self) -> float:
        """Return the seconds spent on getting batches since the last call."""
        waited, self._waited = self._waited, 0
        return waited

    def model_shape(self) -> tuple[tuple[int, ...], int]:
        """Return the shape of one input, and the number of outputs that the targets call for."""
        if not is_pair(pair := self.source.take(torch.arange(1), ())):
            raise TypeError("a built-in model needs items of (input, target), each one tensor")
        inputs, targets = pair
        outputs = targets.numel() if targets.is_floating_point() else self.source.class_count
        return tuple(inputs.shape[1:]), outputs
