"""A copy of a model that holds no weights, and gets each only while a node uses it."""

import contextlib
import copy
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pickle import PickleError
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rungway.trainers.parallel.tracing.interception import Function, caching_configs

_CANNOT_COPY = (TypeError, RuntimeError, NotImplementedError, PickleError)


def absent(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that has a shape and no memory. It is NaN, so that no use goes unnoticed."""
    value = math.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(tuple(shape))


def is_absent(tensor: Tensor) -> bool:
    return tensor.is_meta or (tensor.numel() > 1 and not any(tensor.stride()))


def _random_like(weight: Tensor) -> Tensor:
    """Return values of a usual size, which depend only on the weight's shape."""
    if not weight.is_floating_point():
        return weight.new_zeros(weight.shape)
    generator = torch.Generator(weight.device).manual_seed(hash(weight.shape) % 2**32)
    values = weight.new_empty(weight.shape).uniform_(-1, 1, generator=generator)
    if weight.ndim < 2:
        return values.mul_(0.25).add_(0.75)
    return values.mul_(math.prod(weight.shape[1:]) ** -0.5)


class _WithoutGraphs(TorchFunctionMode):
    """Lets a computed tensor be copied, such as weight_norm's weight or a kept feature."""

    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _copy(model: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """Copy a model. An attribute that cannot be copied, such as a lock or a file, is shared."""
    with _WithoutGraphs():
        with contextlib.suppress(*_CANNOT_COPY):
            return copy.deepcopy(model, dict(shared))
        modules = {id(module): module for module in model.modules()}
        for value in (value for module in modules.values() for value in vars(module).values()):
            try:
                copy.deepcopy(value, shared | modules)
            except _CANNOT_COPY:
                shared[id(value)] = value
        return copy.deepcopy(model, shared)


class Skeleton:
    """Runs a model of any size on one device, and changes nothing in the original."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        values: Mapping[str, Tensor] | None = None,
        originals: Container[int] = (),
    ) -> None:
        """Copy `model`. Weights that have no memory there, and are not in `values`, are random.

        `originals` are the ids of the real model's weights, which a closure may still reach.
        """
        self.originals = originals
        weights = dict(model.named_parameters())
        present = {name: w.detach() for name, w in weights.items() if not is_absent(w)}
        self.values = present if values is None else values
        self.device = device
        shared: dict[int, Tensor] = {
            id(w): nn.Parameter(absent(w.shape, w.dtype, device), w.requires_grad)
            for w in weights.values()
        }
        self.model = _copy(model, shared).to(device)
        self._twins = list(zip(model.modules(), self.model.modules(), strict=True))
        for config in caching_configs(self.model):
            config.use_cache = False
        self.weights = dict(self.model.named_parameters())
        self.names = {weight: name for name, weight in self.weights.items()}
        self._loaded: dict[nn.Parameter, Tensor] = {}

    def copy(self, device: torch.device | None = None) -> "Skeleton":
        """Return another skeleton, which no earlier forward pass of the copy has touched."""
        other = Skeleton(self.model, device or self.device, self.values, self.originals)
        copies = dict(other._twins)
        other._twins = [(real, copies[own]) for real, own in self._twins if own in copies]
        return other

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Have code that holds the real modules, as a hook or a loss may, reach their copies."""
        before = [(real, vars(real)) for real, _ in self._twins]
        for real, own in self._twins:
            object.__setattr__(real, "__dict__", vars(own))
        try:
            yield
        finally:
            for real, attributes in before:
                object.__setattr__(real, "__dict__", attributes)

    def load(self, names: Iterable[str]) -> None:
        """Put these weights on the device, until `unload`."""
        for name in names:
            if (weight := self.weights[name]) not in self._loaded:
                self._loaded[weight] = weight.data
                value = self.values.get(name)
                # A copy, since a forward pass may change a weight, as Embedding's max_norm does.
                weight.data = (
                    _random_like(weight.data) if value is None else value.to(self.device, copy=True)
                )

    def unload(self) -> None:
        while self._loaded:
            weight, empty = self._loaded.popitem()
            weight.data, weight.grad = empty, None

    @contextlib.contextmanager
    def loaded(self, names: Iterable[str]) -> Iterator[None]:
        try:
            self.load(names)
            yield
        finally:
            self.unload()
