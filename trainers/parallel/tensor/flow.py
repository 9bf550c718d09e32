"""Follows the output of each linear layer through a forward pass, to see which could be paired."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.tensor.layers import is_linear
from rungway.trainers.parallel.tensor.pairing import READS, used_values, written
from rungway.trainers.parallel.tracing.interception import QUERIES, Function, name_of

_SIZES = ("shape", "size", "numel", "nelement", "__len__")
_PLAIN = (bool, int, float, str, type(None))


class Flow(TorchFunctionMode):
    """What happened to the outputs and the weights of a model's layers, all by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.consumers: dict[str, set[str]] = defaultdict(set)
        """For each linear layer, the next ones that its output reaches."""
        self.places: dict[str, set[str]] = defaultdict(set)
        """For each linear layer, the modules whose code computes with its output."""
        self.escaped: set[str] = set()
        """The layers whose outputs reach Python or leave the model."""
        self.exposed: set[str] = set()
        """The weights that are used or measured other than by a layer that holds them."""
        self.calls: dict[str, dict[tuple[object, ...], Any]] = defaultdict(dict)
        """For each module that was called, its arguments for each kind of call."""
        self.trains = False
        """Whether the running pass is one of training, in which a module may still evaluate."""
        self._model, self._running = model, [("", nn.Module())]
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._sources: Any = WeakIdKeyDictionary()
        self._copies: dict[object, Any] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in self._model.named_modules():
                enter = functools.partial(self._enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def _sources_of(self, value: Any) -> frozenset[str]:
        tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in tensors))

    def escape(self, value: Any) -> None:
        self.escaped |= self._sources_of(value)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append((name, module))
        if is_linear(module):
            for source in self._sources_of((args, kwargs)):
                self.consumers[source].add(name)
        if sum(map(is_linear, module.modules())) < 2:
            self.calls[name] = {}
            return
        kind = (self.trains, *map(_described, tree_leaves((args, kwargs))))
        # Calls of one kind share their arguments, so that memory does not grow with depth.
        if (key := (type(module), kind)) not in self._copies:
            self._copies[key] = tree_map_only(Tensor, functools.cache(self._copy), (args, kwargs))
        self.calls[name][kind] = self._copies[key]

    def _copy(self, tensor: Tensor) -> Tensor:
        sources, self._sources = self._sources, WeakIdKeyDictionary()
        copy = tensor.detach().clone()
        self._sources = sources
        return copy

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        name, _ = self._running.pop()
        if is_linear(module) and isinstance(output, Tensor):
            self._sources[output] = frozenset([name])
        elif module is self._model:
            self.escape(output)

    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        result = func(*args, **kwargs)
        if name in QUERIES and name not in _SIZES:
            return result
        place, module = self._running[-1]
        tensors = used_values(name, args, kwargs)
        for weight in (tensor for tensor in tensors if id(tensor) in self._names):
            # A skeleton reads `data` to load a weight.
            if name != "data" and not _is_own_use(module, weight, func, kwargs):
                self.exposed.add(self._names[id(weight)])
        if name in _SIZES or is_linear(module) or not (sources := self._sources_of(tensors)):
            return result
        if name in READS:
            self.escaped |= sources
        for tensor in written(name, args, result):
            self._sources[tensor] = sources | self._sources.get(tensor, frozenset())
            for source in sources:
                self.places[source].add(place)
        return result


def _is_own_use(module: nn.Module, weight: Tensor, function: Function, kwargs: Any) -> bool:
    if function is functional.embedding:
        is_plain = not any(map(kwargs.get, ("max_norm", "scale_grad_by_freq", "sparse")))
        return is_plain and isinstance(module, nn.Embedding) and weight is module.weight
    is_known = is_linear(module) or type(module) is nn.MultiheadAttention
    return is_known and any(weight is own for own in module.parameters())


def _described(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, _PLAIN) else type(leaf)
