"""Runs each block of a traced model on its own, with the arguments that the model gives it."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.batches import Batch, arguments
from rungway.trainers.parallel.lines import call_model
from rungway.trainers.parallel.recomputation import local_tensors, refiller
from rungway.trainers.parallel.task import Precision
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

Visit = Callable[[str, Callable[[], Any], Callable[[Any], Any]], None]
"""Takes a block's name, a function that copies its arguments, and one that runs it on a copy."""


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
        self._skeleton, self._visit = skeleton, visit
        self._used = {node.name: node.weights for node in trace.nodes if node.is_block}

    def on_block(self, name: str, forward: Function, args: Any, kwargs: Any) -> Any:
        names = self._skeleton.names
        own = {names[weight] for weight in self.blocks[name].parameters()}
        with self._skeleton.loaded(
            own | (self._used.get(name, own) & self._skeleton.weights.keys())
        ):
            self._visit(name, lambda: _fresh((args, kwargs)), lambda a: forward(*a[0], **a[1]))
            with _saving_nothing():
                return _fresh(forward(*args, **kwargs))

    def on_operation(self, function: Function, args: Any, kwargs: Any) -> Any:
        names = self._skeleton.names
        given = () if name_of(function) in QUERIES else local_tensors((args, kwargs))
        weights = [names[w] for w in given if isinstance(w, nn.Parameter) and w in names]
        with self._skeleton.loaded(weights), _saving_nothing():
            return function(*args, **kwargs)


def _saving_nothing() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty)


def visit_blocks(skeleton: Skeleton, trace: Trace, given: tuple[Any, Any], visit: Visit) -> Any:
    """Run the model on these arguments, and call `visit` before each block. Return its outputs."""
    visitor = _Visitor(skeleton, trace, visit)
    with torch.enable_grad(), visitor.over(visitor.blocks):
        return call_model(skeleton.model, *given)


def differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in local_tensors(value) if tensor.requires_grad]


def time_blocks(
    skeleton: Skeleton, trace: Trace, batch: Batch, precision: Precision
) -> list[float]:
    """Return the seconds of a forward and a backward pass through each block."""
    device, seconds = skeleton.device, list[float]()

    def once(given: Any, run: Callable[[Any], Any]) -> float:
        began = now(device)
        ends = differentiable(run(given))
        torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
        return now(device) - began

    def visit(name: str, copy: Callable[[], Any], run: Callable[[Any], Any]) -> None:
        seconds.append(min(once(copy(), run) for _ in range(3)))

    has_closure = trace.foreign_use is not None
    with precision(device), reaching_the_host(device if has_closure else torch.device("cpu")):
        visit_blocks(skeleton.copy(), trace, arguments(on_device(batch, device)), visit)
    # A model whose path depends on the batch may have called more or fewer blocks this time.
    return (seconds + [0.0] * len(trace.calls))[: len(trace.calls)]
