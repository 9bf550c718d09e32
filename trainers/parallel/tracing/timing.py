"""Runs each node of a traced model on its own, with the arguments that the model gives it."""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.batches import Batch, arguments
from rungway.trainers.parallel.lines import call_model
from rungway.trainers.parallel.recomputation import local_tensors, refiller
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.analysis import on_device, reaching_the_host
from rungway.trainers.parallel.tracing.interception import (
    QUERIES,
    Function,
    Interceptor,
    blocks_of,
    name_of,
)
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import Trace


class Call(NamedTuple):
    """A call of a block or of an operation, which can be repeated on copies of its arguments."""

    block: str | None
    weights: list[nn.Parameter]
    copy: Callable[[], Any]
    run: Callable[[Any], Any]


Visit = Callable[[Call], None]


def now(device: torch.device) -> float:
    """Return the time, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _fresh(value: Any) -> Any:
    """Return a copy that has no autograd graph, and that a block may change in place."""
    copies = [t.detach().requires_grad_(t.requires_grad).clone() for t in local_tensors(value)]
    return refiller(value)(copies)


class _Visitor(Interceptor):
    def __init__(self, skeleton: Skeleton, trace: Trace, visit: Visit) -> None:
        super().__init__()
        self.blocks = blocks_of(skeleton.model, trace.blocks)
        self._skeleton, self._visitor = skeleton, visit
        self._used = {node.name: node.weights for node in trace.nodes if node.is_block}

    def _visit(self, call: Call) -> None:
        # A checkpoint of the model's own must not take these activations for its own.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            self._visitor(call)

    def on_block(self, name: str, forward: Function, args: Any, kwargs: Any) -> Any:
        skeleton = self._skeleton
        own = {skeleton.names[weight] for weight in self.blocks[name].parameters()}
        used = own | (self._used.get(name, own) & skeleton.weights.keys())
        with skeleton.loaded(used):
            self._visit(_call(name, [skeleton.weights[n] for n in used], forward, args, kwargs))
            with _saving_nothing():
                return _fresh(forward(*args, **kwargs))

    def on_operation(self, function: Function, args: Any, kwargs: Any) -> Any:
        names = self._skeleton.names
        given = () if name_of(function) in QUERIES else local_tensors((args, kwargs))
        weights = [w for w in given if isinstance(w, nn.Parameter) and w in names]
        with self._skeleton.loaded(names[weight] for weight in weights):
            if weights or (torch.is_grad_enabled() and any(t.requires_grad for t in given)):
                try:
                    self._visit(_call(None, weights, function, args, kwargs))
                except RuntimeError as error:
                    # An operation that fails on copies, or has no derivative, counts as free.
                    if is_out_of_memory(error):
                        raise
            with _saving_nothing():
                return function(*args, **kwargs)


def _call(
    block: str | None, weights: list[nn.Parameter], function: Function, args: Any, kwargs: Any
) -> Call:
    return Call(block, weights, lambda: _fresh((args, kwargs)), lambda a: function(*a[0], **a[1]))


def _saving_nothing() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty)


def visit_nodes(
    skeleton: Skeleton,
    trace: Trace,
    given: tuple[Any, Any],
    loss: Callable[[Any], Any] | None,
    precision: Precision,
    visit: Visit,
) -> None:
    """Run the model and the loss, and call `visit` before each node."""
    visitor, device = _Visitor(skeleton, trace, visit), skeleton.device

    def gathered(tile: Tile) -> Tensor:
        return torch.ones(tile.shape, dtype=tile.dtype, device=device, requires_grad=True).clone()

    has_closure = trace.foreign_use is not None
    with (
        torch.enable_grad(),
        skeleton.standing_in(),
        reaching_the_host(device if has_closure else torch.device("cpu")),
    ):
        with precision(device), visitor.over(visitor.blocks):
            outputs = call_model(skeleton.model, *given)
        outputs = tree_map_only(Tile, gathered, outputs)
        if loss:
            with visitor.over({}):
                loss(outputs)


def differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in local_tensors(value) if tensor.requires_grad]


def time_call(call: Call, device: torch.device, repeats: int) -> tuple[float, float]:
    """Return the least seconds of a forward pass, and of a backward pass."""
    forwards, backwards = [], []
    for _ in range(repeats):
        for weight in call.weights:
            weight.grad = None
        given, began = call.copy(), now(device)
        ends = differentiable(call.run(given))
        forwards.append(now(device) - began)
        gradients, began = list(map(torch.ones_like, ends)), now(device)
        torch.autograd.backward(ends, gradients)
        backwards.append(now(device) - began)
    return min(forwards), min(backwards)


def likeness(skeleton: Skeleton, call: Call) -> Hashable:
    """Describe a call of a block, so that repeated layers are measured once and come out equal."""
    assert call.block is not None
    given = [(t.shape, t.dtype, t.requires_grad) for t in local_tensors(call.copy())]
    block = skeleton.model.get_submodule(call.block)
    weights = [(weight.shape, weight.requires_grad) for weight in block.parameters()]
    return type(block), repr(block), *given, *weights


def time_blocks(
    skeleton: Skeleton,
    trace: Trace,
    batch: Batch,
    precision: Precision,
    loss: Function | None = None,
) -> list[float]:
    """Return the seconds of both passes through each block and the operations that follow it."""
    device, seconds, known = skeleton.device, [0.0], dict[Hashable, float]()
    skeleton, batch = skeleton.copy(), on_device(batch, device)

    def visit(call: Call) -> None:
        if call.block is None:
            seconds[-1] += sum(time_call(call, device, 2))
            return
        if (key := likeness(skeleton, call)) not in known:
            known[key] = sum(time_call(call, device, 3))
        seconds.append(known[key])

    score = (lambda outputs: loss(outputs, batch)) if loss else None
    visit_nodes(skeleton, trace, arguments(batch), score, precision, visit)
    # A model whose path depends on the batch may have called more or fewer blocks this time.
    before, first, *others = seconds + [0.0] * (len(trace.calls) + 1)
    return [before + first, *others][: len(trace.calls)]
