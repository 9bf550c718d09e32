"""Runs a part of a model's own `forward`: the nodes before it are skipped, and it ends early."""

import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.batches import open_dataclasses
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.lines import call_model, current_line
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.interception import QUERIES, Function, Interceptor, name_of
from rungway.trainers.parallel.tracing.skeleton import Skeleton, absent, is_absent
from rungway.trainers.parallel.tracing.trace import INPUT, Activation, ActivationSpec, Node, Trace

_FLAT = (Tensor, int, float, str, type(None), torch.dtype, torch.device)

NodeResults = tuple[Any, ...]
"""What a node returned, with an `ActivationSpec` for each activation."""


class Span(NamedTuple):
    """The nodes of a trace to run. The last span also runs whatever follows its nodes."""

    trace: Trace
    nodes: range
    is_last: bool


class _Stop(BaseException):
    """Leaves the model's `forward`, past any `except Exception`."""


def _leaves(args: Any, kwargs: Any) -> list[Any]:
    """Return what `tree_leaves` does. Most calls nest nothing, and it would slow each of them."""
    given = [*args, *kwargs.values()]
    return given if all(isinstance(value, _FLAT) for value in given) else tree_leaves(given)


def spec_of(value: Tensor | Tile, activation: Activation, samples: int) -> ActivationSpec:
    dims = activation.sample_dims
    shape = tuple(n // samples if dim in dims else n for dim, n in enumerate(value.shape))
    return ActivationSpec(shape, value.dtype, dims, isinstance(value, Tile))


class PartialRun(Interceptor):
    """One forward pass of a span.

    A skipped node returns the tensors that were received, if the span needs them. For any other
    it returns a stand-in with the right shape, since the model's code may ask for that.
    """

    def __init__(
        self,
        span: Span,
        earlier: Sequence[NodeResults],
        received: Mapping[int, Tensor | Tile],
        samples: int,
        device: torch.device,
        after_node: Callable[[int], None],
        skeleton: Skeleton | None = None,
    ) -> None:
        """`earlier` describes the skipped nodes. `skeleton` is given if its model is to run."""
        super().__init__()
        self.activations: dict[int, Any] = dict(received)
        self.results: list[NodeResults] = []
        self._span, self._earlier, self._samples = span, earlier, samples
        self._device, self._after_node, self._skeleton = device, after_node, skeleton
        self._at = 0
        self._wanted = set(span.trace.crossing(span.nodes.stop))
        self._is_stand_in: Any = WeakIdKeyDictionary()  # for each activation that the model holds

    def image(self, image: Tensor | Tile) -> Any:
        """Return what to give the model in place of the batch's images, its first activation."""
        if self._span.nodes.start == 0 and 0 not in self.activations:
            self.activations[0] = image
        return self._recalled(0, spec_of(image, self._span.trace.activations[0], self._samples))

    def image_if_received(self) -> Any:
        """Return the batch's images if they have crossed the cut unchanged, and otherwise None."""
        is_image = 0 in self.activations and self._span.trace.activations[0].producer == INPUT
        return self.image(self.activations[0]) if is_image else None

    def run(self, model: nn.Module, blocks: Mapping[str, nn.Module], args: Any, kwargs: Any) -> Any:
        """Return the model's outputs, or None unless the span is the last."""
        self._blocks = blocks
        try:
            with self.over(blocks):
                outputs = call_model(model, args, kwargs)
        except _Stop as stop:
            # This ends a checkpoint that was left halfway, or it would take all later activations.
            traceback.clear_frames(stop.__traceback__)
            return None
        except Exception as error:
            if self._at < len(self._span.trace.nodes):
                error.add_note(f"in {self._span.trace.describe(self._at)}")
            raise
        if self._span.is_last and self._at >= self._span.nodes.start:
            self._require_values(tree_leaves(open_dataclasses(outputs)))
            return outputs
        if self._at < self._span.nodes.stop:
            self._stray("its end")
        return None

    def on_block(self, name: str, forward: Function, args: Any, kwargs: Any) -> Any:
        return self._node(name, True, forward, args, kwargs, _leaves(args, kwargs))

    def on_operation(self, function: Function, args: Any, kwargs: Any) -> Any:
        if (name := name_of(function)) not in QUERIES:
            given = _leaves(args, kwargs)
            if any(map(self._is_active, given)):
                return self._node(name, False, function, args, kwargs, given)
        return function(*args, **kwargs)

    def _is_active(self, leaf: Any) -> bool:
        return isinstance(leaf, nn.Parameter | Tile) or (
            isinstance(leaf, Tensor) and leaf in self._is_stand_in
        )

    def _node(
        self, name: str, is_block: bool, call: Function, args: Any, kwargs: Any, given: list[Any]
    ) -> Any:
        span, at = self._span, self._at
        if at == span.nodes.stop and not span.is_last:
            raise _Stop
        node = span.trace.nodes[at] if at < len(span.trace.nodes) else None
        is_expected = node is not None and (node.name, node.is_block) == (name, is_block)
        if span.is_last and at >= span.nodes.start:
            result = self._in_the_last_span(name, is_block, is_expected, call, args, kwargs, given)
        elif node is None or not is_expected:
            self._stray(f"`{name}`")
        elif at < span.nodes.start:
            result = self._skipped(node, given)
        else:
            self._require_values(given)
            with self._loaded(node.weights):
                result = self._recorded(node, call(*args, **kwargs))
        self._at += 1
        self._after_node(at)
        return result

    def _loaded(self, weights: set[str]) -> contextlib.AbstractContextManager[None]:
        return self._skeleton.loaded(weights) if self._skeleton else contextlib.nullcontext()

    def _in_the_last_span(
        self,
        name: str,
        is_block: bool,
        is_expected: bool,
        call: Function,
        args: Any,
        kwargs: Any,
        given: list[Any],
    ) -> Any:
        """Run a node. No later stage follows the trace, so any path with its weights will do."""
        self._require_values(given)
        weights = [leaf for leaf in given if isinstance(leaf, nn.Parameter)]
        if is_block and (self._skeleton or not is_expected):
            weights += self._blocks[name].parameters()
        if not self._skeleton:
            if any(map(is_absent, weights)):
                self._stray(f"`{name}`, whose weights another stage holds")
            return call(*args, **kwargs)
        names = {self._skeleton.names[weight] for weight in weights}
        with self._loaded(
            names | (self._span.trace.nodes[self._at].weights if is_expected else set())
        ):
            result = call(*args, **kwargs)
            result = result.view_as(result) if isinstance(result, nn.Parameter) else result
        for leaf in _leaves([result], {}):
            if isinstance(leaf, Tensor) and not any(leaf is each for each in given):
                self._is_stand_in[leaf] = False
        return result

    def _skipped(self, node: Node, given: list[Any]) -> Any:
        leaves = list(self._earlier[self._at])
        for place, number in enumerate(node.results):
            if place in node.passed:
                leaves[place] = given[node.passed[place]]
            elif number is not None:
                leaves[place] = self._recalled(number, leaves[place])
        return tree_unflatten(leaves, node.structure)

    def _recalled(self, number: int, spec: ActivationSpec) -> Any:
        value = self.activations.get(number)
        if is_missing := value is None:
            value = absent(spec.shape_for(self._samples), spec.dtype, self._device)
        self._is_stand_in[value] = is_missing
        return value

    def _recorded(self, node: Node, result: Any) -> Any:
        leaves, structure = tree_flatten(result)
        if len(leaves) != len(node.results):
            self._stray(f"other results from `{node.name}`")
        told: list[Any] = []
        for place, (leaf, number) in enumerate(zip(leaves, node.results, strict=True)):
            is_tensor = isinstance(leaf, Tensor | Tile)
            if place not in node.passed and is_tensor != (number is not None):
                self._stray(f"other results from `{node.name}`")
            if number is None:
                told.append(None if is_tensor else leaf)
                continue
            if isinstance(leaf, nn.Parameter):
                leaves[place] = leaf = leaf.view_as(leaf)
                result = tree_unflatten(leaves, structure)
            self._is_stand_in[leaf] = False
            if number in self._wanted:
                self.activations[number] = leaf
            told.append(spec_of(leaf, self._span.trace.activations[number], self._samples))
        self.results.append(tuple(told))
        return result

    def _require_values(self, given: list[Any]) -> None:
        if any(isinstance(leaf, Tensor) and self._is_stand_in.get(leaf) for leaf in given):
            self._stray("a tensor that stayed on an earlier stage")

    def _stray(self, what: str) -> NoReturn:
        trace = self._span.trace
        expected = trace.describe(self._at) if self._at < len(trace.nodes) else "its end"
        where = f" at {line}" if (line := current_line()) else ""
        raise LayoutError(
            f"the model came to {what}{where}, but to {expected} when it was traced. Stages need "
            "one path between the blocks for every batch, with no layers dropped at random; move "
            "that choice into a block, or use only `data` and `tensor`"
        )
