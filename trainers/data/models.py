"""Keeping a loaded model between trials, so that none can pass a change on to the next."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.data.cache import DataCache

_Model = TypeVar("_Model")
_VALUES_AT_ONCE = 2**24
_WIDEST_FIRST = (torch.int64, torch.int32, torch.int16, torch.uint8)


def sharing_weights(model: _Model) -> _Model:
    """Copy a model's modules, settings, hooks and buffers, but not the values of its weights."""
    assert isinstance(model, nn.Module)
    # A subclass, such as a quantized weight, cannot be made again around the same values.
    weights = {
        id(each): nn.Parameter(each.data, each.requires_grad)
        if type(each) is nn.Parameter
        else each
        for each in model.parameters()
    }
    return copy.deepcopy(model, weights)


def _checksums(model: nn.Module) -> list[int]:
    """Sum the bits of each weight. A merge writes through `.data`, and leaves no other sign."""
    sums: list[Tensor] = []
    for weight in model.parameters():
        values = weight.data.flatten()
        for part in () if weight.is_meta else torch.split(values, _VALUES_AT_ONCE):
            start, size = part.storage_offset() * part.element_size(), part.nbytes
            kind = next(k for k in _WIDEST_FIRST if not (start % k.itemsize or size % k.itemsize))
            sums.append(part.view(kind).sum())
    return [int(each) for each in sums]


def _is_on_host(model: object) -> bool:
    return isinstance(model, nn.Module) and all(each.is_cpu for each in model.parameters())


class KeptModel:
    """A model that a worker loads once. On the host, a node's workers share one copy of it."""

    def __init__(
        self,
        cache: DataCache,
        identity: object,
        load: Callable[[], Any],
        seed: int,
        device: torch.device,
    ) -> None:
        self.identity = identity
        self._cache, self._load, self._seed, self._device = cache, load, seed, device
        self._model: nn.Module | None = None
        self._checksums: list[int] = []

    def is_intact(self) -> bool:
        """Return whether it is loaded, and no copy that was lent has changed its weights."""
        return self._model is not None and _checksums(self._model) == self._checksums

    def lend(self) -> Any:
        """Return a copy that shares the weights. They are loaded again if they have changed."""
        if not self.is_intact():
            self._model = None  # The device may have no room for two.
            self._model = self._loaded()
            self._checksums = _checksums(self._model)
        return sharing_weights(self._model)

    def _loaded(self) -> nn.Module:
        if self._device.type == "cpu":
            model = self._cache.share(self.identity, self._load, self._seed, _is_on_host)
        else:
            with randomness.seeded(self._seed):
                model = self._load()
        if not isinstance(model, nn.Module):
            raise TypeError(f"a base model must be a torch.nn.Module, not {model!r:.60}")
        return model.to(self._device) if _is_on_host(model) else model
