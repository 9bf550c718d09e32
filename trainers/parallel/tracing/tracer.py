"""Runs a skeleton once, and records its nodes and what a split could not reproduce."""

import math
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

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
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tracing.dataflow import Dataflow, Watcher
from rungway.trainers.parallel.tracing.effects import (
    frozen_batch_norm,
    has_buffers,
    host_generators,
    is_in_a_custom_function,
    is_in_place,
    other_buffers,
    torch_generators,
    writes_a_weight,
)
from rungway.trainers.parallel.tracing.interception import (
    QUERIES,
    Function,
    blocks_of,
    name_of,
)
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import INPUT, Node, Trace

_READS_A_NUMBER = ("__bool__", "item", "__float__", "__int__", "__index__", "tolist", "numpy")
PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.Size)
"""The types of the results that a later stage can be told, without running the block."""


class Tracer(Dataflow):
    """Records one forward pass. Seed the generators first."""

    def __init__(self, skeleton: Skeleton, blocks: list[str], watch: Watcher | None = None) -> None:
        """`watch` is shown each activation, with its number, as it is made."""
        super().__init__(Trace(blocks), watch)
        self.constants: list[tuple[int, Any]] = []
        """The results that are not tensors, each with its node."""
        self.watch_inside: Watcher | None = None
        """Is shown the result of each operation inside a block, with that block's node."""
        self._skeleton = skeleton
        self._blocks = blocks_of(skeleton.model, blocks)
        self._checkpoint: FrameType | None = None  # the one around the latest node
        self._reads_a_number = False
        self._is_in_the_loss = False

    def run(self, batch: Batch, loss: Function | None, precision: Precision) -> Any:
        """Trace the model and then `loss(outputs, batch)`. Return the loss, or else the outputs."""
        model, trace = self._skeleton.model, self.trace
        if (image := image_of(batch)) is not None:
            self._add(image, INPUT)
        buffers = other_buffers(model)
        self._buffers = set(map(id, model.buffers()))
        self._between = host_generators()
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
        has_changed = not has_buffers(model, buffers)
        trace.has_other_state = has_changed and not any(n.has_other_state for n in trace.nodes)
        trace.loss_is_sum = bool(loss) and isinstance(result, tuple | list)
        trace.obstacles += self._aliases.obstacles(trace)
        self._mark_gradients(tensors_of(result))
        self._checkpoint = None
        return result

    def _note_host_draws(self) -> None:
        if self._between != host_generators():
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
        buffers, self._reads_a_number = other_buffers(block), False
        on_host, in_torch = host_generators(), torch_generators(self._skeleton.device)
        with self:
            result = forward(*args, **kwargs)
        self._between = host_generators()
        has_drawn = in_torch != torch_generators(self._skeleton.device)
        if node.normalizes and (on_host != self._between or (has_drawn and self._reads_a_number)):
            node.norm_refusal = node.norm_refusal or SKIPS_A_NORM
        node.has_other_state = not has_buffers(block, buffers)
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
        call = frozen_batch_norm if normalizes else function
        if self._is_in_the_loss:
            for tensor in tensors:  # A hook or an attribute may have kept it for the loss.
                if tensor in self._numbers or tensor in self._origins:
                    self._use(tensor)
            return call(*args, **kwargs)
        if writes_a_weight(name, args, kwargs):
            self.trace.changed_weight = current_line() or "one place"
        is_active = any(isinstance(t, nn.Parameter) or t in self._numbers for t in tensors)
        if self.is_in_a_block:
            node = self.trace.nodes[-1]
            node.weights |= weights
            self._reads_a_number |= name in _READS_A_NUMBER
            if is_in_place(name) and args and id(args[0]) in self._buffers:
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
            torch_generators(self._skeleton.device),
        )
        result = function(*args, **kwargs)
        self.trace.draws |= before != torch_generators(self._skeleton.device)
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
        self._note_norm(node, call is frozen_batch_norm)
        self.trace.nodes.append(node)
        if is_in_place(name) and isinstance(args[0], Tensor) and args[0] not in self._numbers:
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
        if is_in_a_custom_function():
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


SKIPS_A_NORM = "may skip its BatchNorm at random, and ranks would differ; drop paths by a mask"
CHECKPOINTS_A_NORM = "has a BatchNorm under torch.utils.checkpoint; use `recompute` in its place"
