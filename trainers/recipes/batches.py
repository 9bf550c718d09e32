"""Batches from any map-style data set of (input, target) pairs."""

import functools
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from rungway.trainers.parallel.task import Epoch


class Batches:
    def __init__(self, dataset: Any, size: int, dtype: torch.dtype) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"batch_size must be a whole number of 1 or more, not {size!r}")
        if not hasattr(dataset, "__getitem__") or not len(dataset):
            raise ValueError("the recipe's data must be two map-style data sets, neither empty")
        self._dataset = dataset
        self._size = size
        self._dtype = dtype

    def in_order(self) -> Epoch:
        return self._epoch(torch.arange(len(self._dataset)), ())

    def shuffled(self, seed: int, epoch: int) -> Epoch:
        """The order depends on the seed and the epoch alone, so a resume needs no state for it."""
        # A CPU generator reads only 32 bits of its seed, so the two are mixed, not joined.
        generator = torch.Generator().manual_seed((seed + epoch * 0x9E3779B1) % 2**32)
        return self._epoch(torch.randperm(len(self._dataset), generator=generator), (seed, epoch))

    def _epoch(self, order: Tensor, seed: tuple[int, ...]) -> Epoch:
        return Epoch(torch.split(order, self._size), functools.partial(self._load, seed), seed)

    def _item(self, seed: tuple[int, ...], index: int) -> Any:
        """Every rank that loads a sample must draw the same augmentation for it."""
        own = hash((*seed, index)) % 2**32
        random.seed(own)
        np.random.seed(own)
        torch.default_generator.manual_seed(own)
        return self._dataset[index]

    def _load(self, seed: tuple[int, ...], indices: Tensor) -> tuple[Tensor, Tensor]:
        if type(self._dataset) is TensorDataset:
            batch = [
                tensor.index_select(0, indices.to(tensor.device))
                for tensor in self._dataset.tensors
            ]
        else:
            # Or dropout would go on from a sample's seed, and draw what its augmentation drew.
            with torch.random.fork_rng(devices=[]):
                batch = default_collate([self._item(seed, index) for index in indices.tolist()])
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ValueError("each item of the recipe's data must be a pair: (input, target)")
        inputs, targets = (
            part.to(self._dtype) if part.is_floating_point() else part for part in batch
        )
        return inputs, targets

    def model_shape(self) -> tuple[tuple[int, ...], int]:
        """The shape of one input, and how many outputs the targets call for."""
        every = self.in_order()
        inputs, targets = every.load(torch.arange(1))
        if targets.is_floating_point():
            outputs = targets.numel()
        elif hasattr(self._dataset, "classes"):
            outputs = len(self._dataset.classes)
        elif type(self._dataset) is TensorDataset:
            outputs = int(self._dataset.tensors[1].max()) + 1
        else:
            outputs = max(int(every.load(batch)[1].max()) for batch in every.batches) + 1
        return tuple(inputs.shape[1:]), outputs
