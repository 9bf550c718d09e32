"""Column and row layers that share one all-reduce each way, with the model's own code between."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.lines import current_line
from rungway.trainers.parallel.seeding import rank_local_rng
from rungway.trainers.parallel.tensor import layers
from rungway.trainers.parallel.tensor.group import Shard, TensorGroup, copy_to_group
from rungway.trainers.parallel.tensor.heads import Heads
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.interception import QUERIES, Function, name_of
from rungway.trainers.parallel.tracing.skeleton import absent

READS = frozenset(["__bool__", "item", "__float__", "__int__", "__index__", "tolist", "numpy"])
"""The operations that turn a tensor's values into Python's."""
_ATTENTION = "scaled_dot_product_attention"
_BROADCASTS = (_ATTENTION, "add", "add_", "mul", "masked_fill", "masked_fill_", "where")


class Pairing(NamedTuple):
    """Layers to pair up. They are named within `scope`, where all that is sharded stays."""

    scope: str
    columns: tuple[str, ...]
    rows: tuple[str, ...]
    heads: Heads
    resizes: bool
    """Whether the modules' counts of heads and their widths must become the rank's own."""

    @property
    def layers(self) -> list[str]:
        """The layers' names in the model."""
        return [f"{self.scope}.{name}".lstrip(".") for name in (*self.columns, *self.rows)]


def callers(scope: nn.Module, columns: tuple[str, ...]) -> list[nn.Module]:
    """Return the modules from `scope` down to the column layers, and those that help them."""
    paths = (name.split(".") for name in columns)
    names = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    above = [scope.get_submodule(name) for name in sorted(names)]
    below = (child for module in above for child in module.children())
    return list(dict.fromkeys([*above, *(m for m in below if next(m.parameters(), None) is None)]))


def used_values(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors whose values an operation uses."""
    given = args[:1] if name in ("to", "type_as") else (args, kwargs)
    if name.startswith("new_"):
        return []
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]


def written(name: str, args: Any, result: Any) -> Iterator[Tensor]:
    """Yield the tensors that an operation has made or changed."""
    yield from (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and args and isinstance(args[0], Tensor):
        yield from (tensor for tensor in (args[0], args[0]._base) if tensor is not None)


def drops(name: str, args: Any, kwargs: Any) -> bool:
    """Whether an operation draws a dropout mask."""
    if name == _ATTENTION:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return "dropout" in name and bool(kwargs.get("p", 1) and kwargs.get("training", True))


class _Pass(TorchFunctionMode):
    """One call of a scope. It follows the sharded tensors, and adapts what they meet."""

    def __init__(self, heads: Heads, group: TensorGroup) -> None:
        super().__init__()
        self.sharded: Any = WeakIdKeyDictionary()
        self.is_paused = False
        self._heads, self._group = heads, group
        self._own = heads.of_rank(group)[0]
        self._entered: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def enter(self, tensor: Tensor) -> Tensor:
        """Return a tensor that all ranks have, with one all-reduce for all of its gradient."""
        if isinstance(tensor, Tile):
            return tensor.map_features(self.enter)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        if (key := (id(tensor), tensor._version)) not in self._entered:
            self._entered[key] = tensor, copy_to_group(tensor, self._group)
        return self._entered[key][1]

    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or (name := name_of(func)) in QUERIES:
            return func(*args, **kwargs)
        tensors = used_values(name, args, kwargs)
        if not (sharded := [tensor for tensor in tensors if tensor in self.sharded]):
            return func(*args, **kwargs)
        if name in READS:
            raise LayoutError(
                f"the code at {current_line()} reads values of which `tensor` leaves each rank a "
                "part, and did not for the first batch; use `data` or `layer` instead"
            )
        if len(sharded) < len(tensors):
            adapt = functools.partial(self._adapted, name, sharded[0])
            args, kwargs = tree_map_only(Tensor, adapt, (args, kwargs))
        if name in ("view", "reshape"):
            args = _fitted(args)
        if drops(name, args, kwargs):
            with rank_local_rng(sharded[0].device, self._group.rank):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in written(name, args, result):
            self.sharded[tensor] = True
        return result

    def _adapted(self, name: str, partner: Tensor, tensor: Tensor) -> Tensor:
        if tensor in self.sharded:
            return tensor
        tensor = self.enter(tensor)
        # A bias or a mask for each head, such as T5's, was computed for all of them.
        is_by_head = (
            tensor.ndim in (3, 4) and partner.ndim == 4 and partner.shape[1] == len(self._own)
        )
        if name in _BROADCASTS and is_by_head and tensor.shape[-3] == self._heads.queries:
            return tensor.narrow(-3, self._own.start, len(self._own))
        return tensor


def _fitted(args: Any) -> Any:
    """Leave the last size of a reshape open, if the model took it from the whole input's width."""
    tensor, *sizes = args
    sizes = list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if sizes and all(isinstance(n, int) and n > 0 for n in sizes):
        return (tensor, (*sizes[:-1], -1)) if math.prod(sizes) > tensor.numel() else args
    return args


def _apply(settings: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for module, values in settings:
        vars(module).update(values)


class PairedLayers:
    """Shards a pairing's layers in place, and runs them."""

    def __init__(self, scope: nn.Module, pairing: Pairing, group: TensorGroup) -> None:
        self.shards: dict[nn.Parameter, Shard] = {}
        self._heads = heads = pairing.heads
        self._group = group
        self._pass: _Pass | None = None
        self._settings: list[tuple[nn.Module, dict[str, Any]]] = []
        for module in callers(scope, pairing.columns):
            settings: dict[str, Any] = heads.local_settings(module, group, pairing.resizes)
            config = vars(module).get("config")
            if changed := heads.local_settings(config, group, pairing.resizes):
                settings["config"] = copy.copy(config)
                vars(settings["config"]).update(changed)
            self._settings += [(module, settings)] if settings else []
        for layer in map(scope.get_submodule, pairing.columns):
            width = layers.features(layer)[1]
            runs = heads.features(width, group)
            # Key-value heads that several ranks need stay whole, and their gradients are summed.
            is_whole = any(count < group.size for count, _ in heads.sections(width))
            if not is_whole:
                self.shards |= layers.keep_outputs(layer, [n for run in runs for n in run])
            vars(layer)["forward"] = functools.partial(self._column, layer, runs * is_whole)
        for layer in map(scope.get_submodule, pairing.rows):
            (own,) = heads.features(layers.features(layer)[0], group)
            self.shards |= layers.keep_inputs(layer, own)
            vars(layer)["forward"] = functools.partial(self._row, layer)
        vars(scope)["forward"] = functools.partial(self._scope, scope.forward)

    def _scope(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._pass = self._pass, (current := _Pass(self._heads, self._group))
        # Code outside the scope must still see the whole model's counts of heads.
        before = [(module, {n: vars(module)[n] for n in own}) for module, own in self._settings]
        try:
            _apply(self._settings)
            with current:
                result = forward(*args, **kwargs)
        finally:
            self._pass = outer
            _apply(before)

        # Attention weights may be returned, though the trace showed that nothing uses them.
        def hidden(part: Tensor) -> Tensor:
            return absent(part.shape, part.dtype, part.device) if part in current.sharded else part

        leaks = any(isinstance(v, Tensor) and v in current.sharded for v in tree_leaves(result))
        return tree_map_only(Tensor, hidden, result) if leaks else result

    def _paused(self, takes_shards: bool, input: Tensor, work: Function) -> Tensor:
        if (current := self._pass) is None or (input in current.sharded) != takes_shards:
            raise LayoutError(
                f"the code at {current_line()} uses a layer that `tensor` has split in another way "
                "than for the first batch; use `data` or `layer` instead"
            )
        current.is_paused = True
        try:
            output: Tensor = work(current)
        finally:
            current.is_paused = False
        return output

    def _column(self, layer: Any, runs: list[range], input: Tensor) -> Tensor:
        def work(current: _Pass) -> Tensor:
            weights = [layers.matrix(layer), *([] if layer.bias is None else [layer.bias])]
            if runs:
                whole = map(current.enter, weights)
                weights = [torch.cat([w[run.start : run.stop] for run in runs]) for w in whole]
            output = functional.linear(current.enter(input), *weights)
            current.sharded[output] = True
            return output

        return self._paused(False, input, work)

    def _row(self, layer: nn.Module, input: Tensor) -> Tensor:
        return self._paused(True, input, lambda _: layers.row(layer, self._group, input))
