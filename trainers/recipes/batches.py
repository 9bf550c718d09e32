"""Batches from any map-style data set of (input, target) pairs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate


class Batches:
    def __init__(self, dataset: Any, size: int, device: str, dtype: torch.dtype) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"batch_size must be a whole number of 1 or more, not {size!r}")
        if not hasattr(dataset, "__getitem__") or not len(dataset):
            raise ValueError("the recipe's data must be two map-style data sets, neither empty")
        self.count = len(dataset)
        self._dataset = dataset
        self._size = size
        self._device = device
        self._dtype = dtype

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self._fetch, torch.split(torch.arange(self.count), self._size))

    def shuffled(self, seed: int, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The order depends on the seed and the epoch alone, so a resume needs no state for it."""
        # A CPU generator reads only 32 bits of its seed, so the two are mixed, not joined.
        generator = torch.Generator().manual_seed((seed + epoch * 0x9E3779B1) % 2**32)
        order = torch.randperm(self.count, generator=generator)
        return map(self._fetch, torch.split(order, self._size))

    def _fetch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        if type(self._dataset) is TensorDataset:
            batch = [tensor.index_select(0, indices) for tensor in self._dataset.tensors]
        else:
            batch = default_collate([self._dataset[index] for index in indices.tolist()])
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise ValueError("each item of the recipe's data must be a pair: (input, target)")
        inputs, targets = (
            part.to(self._device, self._dtype if part.is_floating_point() else None)
            for part in batch
        )
        return inputs, targets

    def model_shape(self) -> tuple[tuple[int, ...], int]:
        """The shape of one input, and how many outputs the targets call for."""
        inputs, targets = self._fetch(torch.arange(1))
        if targets.is_floating_point():
            outputs = targets.numel()
        elif hasattr(self._dataset, "classes"):
            outputs = len(self._dataset.classes)
        elif type(self._dataset) is TensorDataset:
            outputs = int(self._dataset.tensors[1].max()) + 1
        else:
            outputs = max(int(targets.max()) for _, targets in self.in_order()) + 1
        return tuple(inputs.shape[1:]), outputs
