"""Traces a model on several batches, to see how its activations depend on the samples."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.batches import (
    Batch,
    can_split,
    first_samples,
    map_tensors,
    tensors_of,
)
from rungway.trainers.parallel.devices import FollowDevice
from rungway.trainers.parallel.lines import current_line
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tracing.blocks import find_blocks, is_chain
from rungway.trainers.parallel.tracing.branches import PooledReads, extreme_draws
from rungway.trainers.parallel.tracing.dataflow import Watcher
from rungway.trainers.parallel.tracing.interception import Function
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import Obstacle, Trace
from rungway.trainers.parallel.tracing.tracer import Tracer

_COMPARED_VALUES = 4096
_ROUNDS = 3


def differ(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors differ by more than rounding.

    NaN does not count as a difference, since it would appear under any layout.
    """
    if one.shape != other.shape or not (one.is_floating_point() and one.numel()):
        return not torch.equal(one, other)
    # A model in float64 may still compute its norms or its softmax in float32.
    tolerance = max(torch.finfo(one.dtype).eps ** 0.5, 1e-5)
    return bool(((one - other).abs() > tolerance * other.abs().max()).any())


def on_device(batch: Batch, device: torch.device) -> Batch:
    """Return a copy of a batch that a model may change in place."""
    return map_tensors(lambda tensor: tensor.to(device, copy=True), batch)


def reaching_the_host(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Let a skeleton use the original's weights, as it does through a closure."""
    return contextlib.nullcontext() if device.type == "cpu" else FollowDevice(device)


def run_traced(
    skeleton: Skeleton,
    blocks: list[str],
    batch: Batch,
    loss: Function | None,
    precision: Precision,
    watch: Watcher | None = None,
    seed: int | None = 0,
    watch_inside: Watcher | None = None,
    around: contextlib.AbstractContextManager[Any] | None = None,
) -> tuple[Tracer, Any]:
    """Trace one forward pass, and return the tracer with the loss, or else with the outputs."""
    tracer = Tracer(skeleton, blocks, watch)
    tracer.watch_inside = watch_inside
    if seed is not None:
        seed_at(skeleton.device, seed)
    with (
        torch.enable_grad(),
        reaching_the_host(skeleton.device),
        around or contextlib.nullcontext(),
    ):
        return tracer, tracer.run(on_device(batch, skeleton.device), loss, precision)


def _excerpt(tensor: Tensor) -> Tensor:
    values = tensor.detach().reshape(-1)
    return values[:: -(-len(values) // _COMPARED_VALUES) or 1].to("cpu", copy=True)


def _watching(trace: Trace, excerpts: dict[int, Tensor]) -> Watcher:
    """Keep some of the middle sample's values, or of all values if there are no samples."""

    def watch(number: int, tensor: Tensor) -> None:
        known = trace.activations[number].shape if number < len(trace.activations) else ()
        if len(known) != tensor.ndim:
            return
        grown = [dim for dim, size in enumerate(known) if size != tensor.shape[dim]]
        if not grown:
            excerpts[number] = _excerpt(tensor)
        elif [known[dim] for dim in grown] == [2]:
            excerpts[number] = _excerpt(tensor.select(grown[0], 1))

    return watch


def _note_fork(trace: Trace, other: Trace, reason: str, line: str = "") -> int | None:
    """Return the number of nodes that two passes share, unless they took the same path."""
    paths = [[(node.name, node.results) for node in each.nodes] for each in (trace, other)]
    if paths[0] == paths[1]:
        return None
    pairs = enumerate(zip(*paths, strict=False))
    shared = next((at for at, (one, another) in pairs if one != another), min(map(len, paths)))
    line = line or (trace.nodes[shared:] or other.nodes[shared:])[0].call_line
    trace.obstacles.append(Obstacle(shared - 1, math.inf, reason, line, ""))
    return shared


def _compare_shapes(first: Tracer, second: Tracer) -> bool:
    """Find the dimensions of the samples. Return whether both passes took the same path."""
    trace, other = first.trace, second.trace

    def block(start: int, stop: float, reason: str) -> None:
        node = trace.nodes[min(max(start, 0), len(trace.nodes) - 1)]
        trace.obstacles.append(Obstacle(start, stop, reason, node.line, ""))

    trace.output_dims = [
        tuple(dim for dim, (a, b) in enumerate(zip(two, three, strict=False)) if a != b)
        for two, three in zip(trace.output_shapes, other.output_shapes, strict=False)
    ]
    fork = _note_fork(trace, other, "takes another path for another batch")
    shared = len(trace.nodes) if fork is None else fork
    for (at, one), (_, another) in zip(first.constants, second.constants, strict=False):
        if one != another:
            block(at, math.inf, "returns a number that depends on the batch")
    for two, three in zip(trace.activations, other.activations, strict=False):
        if two.producer >= shared:
            break
        sizes = list(zip(two.shape, three.shape, strict=False))
        two.sample_dims = tuple(dim for dim, (a, b) in enumerate(sizes) if a != b)
        if len(two.shape) != len(three.shape) or any(3 * a != 2 * b != 2 * a for a, b in sizes):
            block(two.producer, math.inf, "gives a shape that depends on the batch's values")
        elif len(two.sample_dims) > 1:
            block(two.producer, two.last_use, "gives a value for each pair of samples")
    return fork is None


def _analyse(run: Callable[..., Tracer], batch: Batch) -> Trace:
    if not can_split(batch):
        return run(batch).trace
    first = run(first_samples(batch, 0, 1))
    trace, among, alone = first.trace, dict[int, Tensor](), dict[int, Tensor]()
    second = run(first_samples(batch, 1, 0, 2), _watching(trace, among), 1)
    has_one_path = _compare_shapes(first, second)
    third = run(first_samples(batch, 0, 0, 0), _watching(trace, alone), 1).trace
    if not has_one_path or len(third.activations) != len(trace.activations):
        return trace
    for number in sorted(among.keys() & alone.keys()):
        activation, is_same = trace.activations[number], not differ(among[number], alone[number])
        activation.is_shared = is_same and not activation.sample_dims
        if activation.sample_dims and not is_same and trace.mixer is None:
            trace.mixer = activation.producer
    if trace.mixer is not None and (line := _mixing_line(run, batch, trace.mixer)):
        trace.nodes[trace.mixer].line = line
    return trace


def _mixing_line(run: Callable[..., Tracer], batch: Batch, node: int) -> str | None:
    """Return the line in a block at which the middle sample begins to depend on the others."""

    def middle_rows(*samples: int) -> list[tuple[str, Tensor]]:
        rows = []

        def watch(at: int, tensor: Tensor) -> None:
            if at == node and tensor.shape[:1] == (len(samples),):
                rows.append((current_line(), _excerpt(tensor[1])))

        run(first_samples(batch, *samples), inside=watch)
        return rows

    pairs = zip(middle_rows(1, 0, 2), middle_rows(0, 0, 0), strict=False)
    return next((line for (line, one), (_, other) in pairs if differ(one, other)), None)


def _force_branches(trace: Trace, forward: Callable[..., tuple[Tracer, Any]], batch: Batch) -> None:
    """Take the branches that the traced batch did not, and note those that change anything."""

    def forced(around: contextlib.AbstractContextManager[Any]) -> tuple[Tracer, Any] | None:
        try:
            return forward(batch, around)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None  # The branch was an assertion.

    for is_high in (False, True) if trace.draws_a_branch else ():
        if other := forced(extreme_draws(is_high)):
            _note_fork(trace, other[0].trace, "is skipped at random")
    expected = tensors_of(forward(batch, reads := PooledReads(batch))[1])
    for line, is_high in itertools.product(reads.lines, (False, True)):
        if other := forced(PooledReads(batch, (line, is_high))):
            _note_fork(trace, other[0].trace, "chooses a path by the batch's values", line)
            found = tensors_of(other[1])
            if len(found) != len(expected) or any(map(differ, found, expected)):
                trace.pooled_branch = trace.pooled_branch or line


def trace_blocks(
    skeleton: Skeleton, blocks: list[str], batch: Batch, loss: Function | None, precision: Precision
) -> Trace:
    """Trace a model with these blocks."""

    def run(
        samples: Batch, watch: Watcher | None = None, seed: int = 0, inside: Watcher | None = None
    ) -> Tracer:
        return run_traced(skeleton, blocks, samples, loss, precision, watch, seed, inside)[0]

    def forward(few: Batch, around: contextlib.AbstractContextManager[Any]) -> tuple[Tracer, Any]:
        return run_traced(skeleton, blocks, few, None, precision, around=around)

    trace = _analyse(run, batch)
    _force_branches(trace, forward, first_samples(batch, 0, 1) if can_split(batch) else batch)
    trace.is_chain = is_chain(skeleton.model) and all(node.is_block for node in trace.nodes)
    trace.is_chain &= not any("." in name or not name for name in blocks)
    return trace


def trace_model(
    skeleton: Skeleton, finest: bool, batch: Batch, loss: Function | None, precision: Precision
) -> Trace:
    """Find a model's blocks and trace it. A module whose code prevents cuts becomes a block."""
    model, whole = skeleton.model, set[str]()
    half = sum(weight.numel() for weight in model.parameters()) / 2
    for _ in range(_ROUNDS):
        trace = trace_blocks(skeleton, find_blocks(model, finest, whole), batch, loss, precision)
        culprits = {
            name
            for name in {obstacle.module for obstacle in trace.obstacles} - whole - {""}
            if sum(weight.numel() for weight in model.get_submodule(name).parameters()) <= half
            and type(model.get_submodule(name)).forward is not torch.nn.Module.forward
        }
        if not culprits:
            break
        whole |= culprits
    return trace
