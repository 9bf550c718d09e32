"""Runs a skeleton once, and records its nodes and what a split could not reproduce."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.batches import (
    Batch,
    arguments,
    image_of,
    open_dataclasses,
    tensors_of,
)
from rungway.trainers.parallel.lines import (
    call_model,
    checkpoint_frame,
    current_line,
    definition_of,
)
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.seeding import generator_of
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tracing.aliases import Aliases
from rungway.trainers.parallel.tracing.interception import (
    QUERIES,
    Function,
    Interceptor,
    blocks_of,
    name_of,
)
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import INPUT, Activation, Node, Obstacle, Trace

_READS_A_NUMBER = ("__bool__", "item", "__float__", "__int__", "__index__", "tolist", "numpy")
PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.Size)
"""The types of the results that a later stage can be told, without running the block."""

Watcher = Callable[[int, Tensor], None]


class _Origin(NamedTuple):
    """Where a tensor came from that depends on activations, but that no node returned."""

    node: int
    reason: str
    line: str
    module: str


def _frozen_batch_norm(
    input: Tensor, mean: Tensor | None, variance: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Stand in for BatchNorm without mixing samples or changing the statistics."""
    affine = dict(zip(("weight", "bias"), args, strict=False)) | kwargs
    if mean is None or variance is None:
        mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
    return functional.batch_norm(input, mean, variance, affine.get("weight"), affine.get("bias"))


def _host_generators() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _is_in_a_custom_function() -> bool:
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


class Tracer(Interceptor):
    """Records one forward pass. Seed the generators first."""

    def __init__(self, skeleton: Skeleton, blocks: list[str], watch: Watcher | None = None) -> None:
        """`watch` is shown each activation, with its number, as it is made."""
        super().__init__()
        self.trace = Trace(blocks)
        self.constants: list[tuple[int, Any]] = []
        """The results that are not tensors, each with its node."""
        self.watch_inside: Watcher | None = None
        """Is shown the result of each operation inside a block, with that block's node."""
        self._skeleton, self._watch = skeleton, watch
        self._blocks = blocks_of(skeleton.model, blocks)
        self._numbers: Any = WeakIdKeyDictionary()
        self._origins: Any = WeakIdKeyDictionary()
        self._edges: list[set[Any]] = []  # the autograd nodes of each activation
        self._arguments: set[int] = set()  # the activations that the running block was given
        self._modules = [""]  # those that are running, the innermost last
        self._aliases = Aliases()
        self._checkpoint: FrameType | None = None  # the one around the latest node
        self._reads_a_number = False
        self._is_in_the_loss = False

    def run(self, batch: Batch, loss: Function | None, precision: Precision) -> Any:
        """Trace the model and then `loss(outputs, batch)`. Return the loss, or else the outputs."""
        model, trace = self._skeleton.model, self.trace
        if (image := image_of(batch)) is not None:
            self._add(image, INPUT)
        buffers = self._other_buffers(model)
        self._buffers = set(map(id, model.buffers()))
        self._between = _host_generators()
        # Save no activations: the model may be split because they do not fit.
        saving = torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty)
        with (
            self._skeleton.standing_in(),
            self._skeleton.loaded(()),
            self._following(model),
            saving,
            self.over(self._blocks),
        ):
            with precision(self._skeleton.device):
                result = outputs = open_dataclasses(call_model(model, *arguments(batch)))
            self._note_host_draws()
            self._is_in_the_loss = True
            if loss:
                result = call_model(loss, (outputs, batch), {})
        for leaf in tensors_of(outputs):
            self._use(leaf)
            trace.outputs.append(self._numbers.get(leaf))
            trace.output_shapes.append(tuple(leaf.shape))
        has_changed = not self._has_buffers(model, buffers)
        trace.has_other_state = has_changed and not any(n.has_other_state for n in trace.nodes)
        trace.loss_is_sum = bool(loss) and isinstance(result, tuple | list)
        trace.obstacles += self._aliases.obstacles(trace)
        self._mark_gradients(tensors_of(result))
        self._checkpoint = None
        return result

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

    @staticmethod
    def _other_buffers(module: nn.Module) -> list[Tensor]:
        owners = [each for each in module.modules() if not isinstance(each, BatchNorm)]
        return [buffer.clone() for each in owners for buffer in each.buffers(recurse=False)]

    def _has_buffers(self, module: nn.Module, before: list[Tensor]) -> bool:
        return all(map(torch.equal, before, self._other_buffers(module)))

    def _torch_generators(self) -> bytes:
        generators = (torch.default_generator, generator_of(self._skeleton.device))
        return b"".join(generator.get_state().numpy().tobytes() for generator in generators)

    def _note_host_draws(self) -> None:
        if self._between != _host_generators():
            self.trace.draws = self.trace.draws_a_branch = True

    # Nodes

    def on_block(self, name: str, forward: Function, args: Any, kwargs: Any) -> Any:
        if self._is_in_the_loss:
            with self:
                return forward(*args, **kwargs)
        self._note_host_draws()
        block, given, line = self._blocks[name], tree_leaves((args, kwargs)), current_line()
        node = Node(name, type(block).__name__, definition_of(forward) or line, line)
        node.has_hooks = bool({*block._forward_hooks, *block._forward_pre_hooks} - self._own_hooks)
        node.weights = {self._skeleton.names[weight] for weight in block.parameters()}
        self._skeleton.load(node.weights)
        tensors = tensors_of(given)
        for tensor in tensors:
            self._use(tensor)
        self._arguments = {self._numbers[t] for t in tensors if t in self._numbers}
        self.trace.nodes.append(node)
        versions = {id(tensor): tensor._version for tensor in tensors}
        buffers, self._reads_a_number = self._other_buffers(block), False
        on_host, in_torch = _host_generators(), self._torch_generators()
        with self:
            result = forward(*args, **kwargs)
        self._between = _host_generators()
        has_drawn = in_torch != self._torch_generators()
        if node.normalizes and (on_host != self._between or (has_drawn and self._reads_a_number)):
            node.norm_refusal = node.norm_refusal or SKIPS_A_NORM
        node.has_other_state = not self._has_buffers(block, buffers)
        changed = {id(t) for t in tensors if t._version != versions[id(t)]}
        for tensor in (tensor for tensor in tensors if id(tensor) in changed):
            self._aliases.note_write(tensor, len(self.trace.nodes) - 1)
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        is_view = any(t.untyped_storage().data_ptr() in storages for t in tensors_of(result))
        node.is_pure &= not (changed or is_view) and all(
            isinstance(leaf, (Tensor, *PLAIN)) for leaf in given
        )
        return self._finish(node, given, result, changed)

    def on_operation(self, function: Function, args: Any, kwargs: Any) -> Any:
        name = name_of(function)
        if name in QUERIES:
            return function(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        tensors = tensors_of(given)
        weights = self._weights_among(tensors)
        self._skeleton.load(weights)
        normalizes = function is functional.batch_norm
        call = _frozen_batch_norm if normalizes else function
        if self._is_in_the_loss:
            for tensor in tensors:  # A hook or an attribute may have kept it for the loss.
                if tensor in self._numbers or tensor in self._origins:
                    self._use(tensor)
            return call(*args, **kwargs)
        if _writes_a_weight(name, args, kwargs):
            self.trace.changed_weight = current_line() or "one place"
        is_active = any(isinstance(t, nn.Parameter) or t in self._numbers for t in tensors)
        if self.is_in_a_block:
            node = self.trace.nodes[-1]
            node.weights |= weights
            self._reads_a_number |= name in _READS_A_NUMBER
            if _is_in_place(name) and args and id(args[0]) in self._buffers:
                node.line = current_line() or node.line
            self._note_norm(node, normalizes)
            origin = self._origin_among(tensors, len(self.trace.nodes) - 1)
            if is_active and not origin:
                origin = self._origin(len(self.trace.nodes) - 1, "passes a tensor on by a side way")
            result = self._spread(origin, name, args, call(*args, **kwargs))
            if self.watch_inside and isinstance(result, Tensor):
                self.watch_inside(len(self.trace.nodes) - 1, result)
            return result
        if is_active:
            return self._operation(name, call, args, kwargs, given, weights)
        origin, before = (
            self._origin_among(tensors, len(self.trace.nodes)),
            self._torch_generators(),
        )
        result = function(*args, **kwargs)
        self.trace.draws |= before != self._torch_generators()
        if name in _READS_A_NUMBER:
            self.trace.draws_a_branch |= self.trace.draws
            if origin:
                self._note_read()
        return self._spread(origin, name, args, result)

    def _operation(
        self, name: str, call: Function, args: Any, kwargs: Any, given: list[Any], weights: set[str]
    ) -> Any:
        at, tensors = len(self.trace.nodes), tensors_of(given)
        for tensor in tensors:
            self._use(tensor)
        versions = [tensor._version for tensor in tensors]
        result = call(*args, **kwargs)
        for tensor, version in zip(tensors, versions, strict=True):
            if tensor._version != version:
                self._aliases.note_write(tensor, at)
        if name != "__setitem__" and not tensors_of(result):
            self._note_read()
            return result
        node = Node(name, None, line := current_line(), line, weights=weights)
        self._note_norm(node, call is _frozen_batch_norm)
        self.trace.nodes.append(node)
        if _is_in_place(name) and isinstance(args[0], Tensor) and args[0] not in self._numbers:
            self._spread(self._origin(at, "writes into a tensor of its own"), name, args, None)
        return self._finish(node, given, result, set())

    def _finish(self, node: Node, given: list[Any], result: Any, changed: set[int]) -> Any:
        """Number what a node returned. `changed` are the arguments that it wrote to."""
        at = len(self.trace.nodes) - 1
        result = tree_map_only(nn.Parameter, lambda weight: weight.view_as(weight), result)
        leaves = tree_leaves(result)
        node.template = tree_map(
            lambda v: torch.empty(0) if isinstance(v, Tensor) else None, result
        )
        positions = {id(leaf): n for n, leaf in enumerate(given) if isinstance(leaf, Tensor)}
        for place, leaf in enumerate(leaves):
            number = None
            if not isinstance(leaf, Tensor):
                self.constants.append((at, leaf if isinstance(leaf, PLAIN) else type(leaf)))
                if not isinstance(leaf, PLAIN):
                    kind = type(leaf).__name__
                    self._block(at, math.inf, f"returns a {kind}, and not a tuple or dict")
            elif id(leaf) in positions and (leaf in self._numbers or id(leaf) not in changed):
                node.passed[place], number = positions[id(leaf)], self._numbers.get(leaf)
            else:
                number = self._add(leaf, at)
            node.results.append(number)
        if checkpoint := checkpoint_frame():
            node.is_pure, node.shares_a_checkpoint = False, checkpoint is self._checkpoint
            if node.shares_a_checkpoint:
                self._block(at - 1, at, "runs several layers in one checkpoint")
        self._checkpoint = checkpoint
        if _is_in_a_custom_function():
            self._block(
                at - 1, at + 1, "runs inside an autograd.Function or a reentrant checkpoint"
            )
        self._skeleton.unload()
        return result

    def _note_norm(self, node: Node, normalizes: bool) -> None:
        if normalizes:
            node.normalizes = True
            if checkpoint_frame():
                node.norm_refusal, node.line = CHECKPOINTS_A_NORM, current_line()

    def _weights_among(self, tensors: list[Tensor]) -> set[str]:
        names, found = self._skeleton.names, set()
        for weight in (tensor for tensor in tensors if isinstance(tensor, nn.Parameter)):
            if weight in names:
                found.add(name := names[weight])
                if self._is_in_the_loss:
                    self.trace.foreign_use = self.trace.foreign_use or current_line() or "the loss"
                if name.rpartition(".")[0] != self._modules[-1]:
                    self.trace.exposed.add(name)
            elif id(weight) in self._skeleton.originals or (
                weight.requires_grad and not self._is_in_the_loss
            ):
                self.trace.foreign_use = self.trace.foreign_use or current_line() or "one place"
        return found

    # Activations

    def _add(self, tensor: Tensor, producer: int) -> int:
        number = self._numbers[tensor] = len(self.trace.activations)
        self.trace.activations.append(
            Activation(producer, producer, tuple(tensor.shape), tensor.dtype)
        )
        self._edges.append({tensor.grad_fn})
        self._aliases.add(tensor, number)
        if _is_in_a_custom_function():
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
            written = tensors_of(args[:1]) if _is_in_place(name) else []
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


SKIPS_A_NORM = "may skip its BatchNorm at random, and ranks would differ; drop paths by a mask"
CHECKPOINTS_A_NORM = "has a BatchNorm under torch.utils.checkpoint; use `recompute` in its place"


def _writes_a_weight(name: str, args: Any, kwargs: Any) -> bool:
    if name in ("embedding", "embedding_bag"):
        return kwargs.get("max_norm") is not None
    return _is_in_place(name) and bool(args) and isinstance(args[0], nn.Parameter)


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
