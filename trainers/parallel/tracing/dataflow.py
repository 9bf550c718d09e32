"""Follows each tensor from the node that made it to the nodes that use it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.batches import (
    tensors_of,
)
from rungway.trainers.parallel.lines import (
    current_line,
)
from rungway.trainers.parallel.tracing.aliases import Aliases
from rungway.trainers.parallel.tracing.effects import (
    is_in_a_custom_function,
    is_in_place,
)
from rungway.trainers.parallel.tracing.interception import (
    Interceptor,
)
from rungway.trainers.parallel.tracing.trace import INPUT, Activation, Obstacle, Trace

Watcher = Callable[[int, Tensor], None]


class _Origin(NamedTuple):
    """Where a tensor came from that depends on activations, but that no node returned."""

    node: int
    reason: str
    line: str
    module: str


class Dataflow(Interceptor):
    """Numbers a trace's activations, and notes an obstacle where a tensor takes a side way."""

    def __init__(self, trace: Trace, watch: Watcher | None) -> None:
        super().__init__()
        self.trace, self._watch = trace, watch
        self._numbers: Any = WeakIdKeyDictionary()
        self._origins: Any = WeakIdKeyDictionary()
        self._edges: list[set[Any]] = []  # the autograd nodes of each activation
        self._arguments: set[int] = set()  # the activations that the running block was given
        self._modules = [""]  # those that are running, the innermost last
        self._aliases = Aliases()

    @contextlib.contextmanager
    def _following(self, model: nn.Module) -> Iterator[None]:
        """Keep track of which modules are running, and of Sequentials that are looped over."""

        def leave(*_: object) -> None:
            self._modules.pop()

        def follow(name: str, module: nn.Module) -> Iterator[Any]:
            def note(*_: object) -> None:
                self.trace.looped |= {name} - set(self._modules[1:])

            yield module.register_forward_pre_hook(lambda *_: self._modules.append(name))
            yield module.register_forward_hook(leave)
            for layer in module if type(module) is nn.Sequential else ():
                if isinstance(layer, nn.Linear):
                    yield layer.register_forward_pre_hook(note)

        hooks = [hook for each in model.named_modules() for hook in follow(*each)]
        self._own_hooks = {hook.id for hook in hooks}
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _add(self, tensor: Tensor, producer: int) -> int:
        number = self._numbers[tensor] = len(self.trace.activations)
        self.trace.activations.append(
            Activation(producer, producer, tuple(tensor.shape), tensor.dtype)
        )
        self._edges.append({tensor.grad_fn})
        self._aliases.add(tensor, number)
        if is_in_a_custom_function():
            self._origins[tensor] = self._origin(producer, "comes out of an autograd.Function")
        else:
            self._origins.pop(tensor, None)
        if self._watch:
            self._watch(number, tensor)
        return number

    def _use(self, tensor: Tensor, at: int | None = None) -> _Origin | None:
        """Note that the node `at`, or the next one, needs a tensor. Return its origin, if any."""
        at, nodes = len(self.trace.nodes) if at is None else at, self.trace.nodes
        origin: _Origin | None = self._origins.get(tensor)
        if (number := self._numbers.get(tensor)) is not None:
            activation = self.trace.activations[number]
            activation.last_use = at
            self._edges[number].add(tensor.grad_fn)
            if at < len(nodes) and number not in self._arguments:
                nodes[at].is_pure = False
        elif origin is None and tensor.grad_fn is not None and at == len(nodes):
            origin = self._origin(INPUT, "takes a tensor that no operation of torch has made")
        if origin and origin.node < at:
            self.trace.obstacles.append(Obstacle(origin.node, at, *origin[1:]))
            for involved in {origin.node, at} & set(range(len(nodes))):
                nodes[involved].is_pure = False
        return origin

    def _origin_among(self, tensors: list[Tensor], at: int) -> _Origin | None:
        return max(filter(None, [self._use(tensor, at) for tensor in tensors]), default=None)

    def _origin(self, node: int, reason: str) -> _Origin:
        # The block's caller must become a block, to hold both ends of the side way.
        is_block = self.is_in_a_block and len(self.trace.nodes) - 1 == node
        caller = self.trace.nodes[node].name.rpartition(".")[0] if is_block else self._modules[-1]
        return _Origin(node, reason, current_line(), caller)

    def _spread(self, origin: _Origin | None, name: str, args: Any, result: Any) -> Any:
        """Mark what an operation made or changed as depending on activations."""
        if origin:
            written = tensors_of(args[:1]) if is_in_place(name) else []
            bases = [tensor._base for tensor in written if tensor._base is not None]
            for tensor in (*tensors_of(result), *written, *bases):
                if tensor not in self._numbers and not isinstance(tensor, nn.Parameter):
                    self._origins[tensor] = origin
        return result

    def _note_read(self) -> None:
        self._block(len(self.trace.nodes) - 1, math.inf, "reads the value of an activation")

    def _block(self, start: int, stop: float, reason: str) -> None:
        line = self.trace.nodes[-1].line if self.is_in_a_block else current_line()
        module = self._modules[-2 if self.is_in_a_block else -1]
        self.trace.obstacles.append(Obstacle(start, stop, reason, line, module))

    def _mark_gradients(self, ends: list[Tensor]) -> None:
        """Find the activations that the backward pass would reach."""
        reached, waiting = set(), [end.grad_fn for end in ends]
        while waiting:
            if (function := waiting.pop()) is not None and function not in reached:
                reached.add(function)
                waiting += [following for following, _ in function.next_functions]
        for activation, edges in zip(self.trace.activations, self._edges, strict=True):
            activation.needs_gradient = not reached.isdisjoint(edges)
        self._edges = []
