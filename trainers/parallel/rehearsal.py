"""Runs a model's chunks in turn in one process, to refuse a split before any training."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.batches import Batch, count_samples, tensors_of
from rungway.trainers.parallel.boxes import extent
from rungway.trainers.parallel.chunk import ChunkShapes, ForwardContext, ModelChunk
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.lines import line_of
from rungway.trainers.parallel.placement import input_box
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tracing.analysis import differ, on_device, reaching_the_host
from rungway.trainers.parallel.tracing.skeleton import Skeleton


@torch.no_grad()
def _run_in_turn(
    skeleton: Skeleton,
    plans: Sequence[ChunkPlan],
    grids: Sequence[Grid | None],
    batch: Batch,
    precision: Precision,
) -> Any:
    """Return what the last chunk gives. With tiles, only the shapes of that mean anything."""
    shapes: list[ChunkShapes] = []
    outputs: Any = []
    samples, device = count_samples(batch), skeleton.device
    for plan, grid in zip(plans, grids, strict=True):
        if shapes and any(grids):
            activations = [plan.trace.activations[number] for number in plan.inputs]
            outputs = [
                torch.zeros(
                    extent(input_box(spec, activation, range(samples), grid)),
                    dtype=spec.dtype,
                    device=device,
                )
                for spec, activation in zip(shapes[-1].outputs, activations, strict=True)
            ]
        outputs = [tensor.clone() for tensor in outputs]  # Views do not survive a message.
        own = skeleton.copy()  # What one stage leaves in its modules must not reach the next.
        chunk = ModelChunk(own.model, plan, grid, (None, None), precision, device, skeleton=own)
        context = ForwardContext(samples, samples, True, (0,), None, shapes)
        with own.standing_in(), reaching_the_host(device):
            saved = chunk.forward(on_device(batch, device), outputs, context)
        outputs, shapes = saved.outputs, [*shapes, saved.shapes]
    return outputs


def compare_with_whole(
    skeleton: Skeleton, plans: Sequence[ChunkPlan], batch: Batch, precision: Precision
) -> None:
    """Raise `LayoutError` unless the chunks together give what the whole model gives."""
    first, last = plans[0], plans[-1]
    whole = dataclasses.replace(first, nodes=range(last.nodes.stop), is_last=True)
    expected = tensors_of(_run_in_turn(skeleton, [whole], [None], batch, precision))
    cause = "it keeps a tensor in an attribute, or changes one that has a view, across a cut"
    try:
        found = tensors_of(_run_in_turn(skeleton, plans, [None] * len(plans), batch, precision))
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, LayoutError) or is_out_of_memory(error):
            raise
        raise LayoutError(
            f"the code at {line_of(error)} fails on a later stage ({error!r:.200}). Perhaps {cause}"
        ) from error
    if len(found) != len(expected) or any(map(_disagree, found, expected)):
        places = " or ".join(plan.trace.describe(plan.nodes.start) for plan in plans[1:])
        raise LayoutError(f"the model gives other outputs when it is cut before {places}: {cause}")


def _disagree(found: Tensor, expected: Tensor) -> bool:
    return differ(found, expected) or not torch.equal(found.isnan(), expected.isnan())


def try_tiles(
    skeleton: Skeleton,
    plans: Sequence[ChunkPlan],
    layout: Layout,
    batch: Batch,
    precision: Precision,
) -> None:
    """Run the tiled chunks on one tile with blank halos. What cannot be tiled raises here."""
    grids = [
        Grid(layout.grid(layout.stage_of(chunk).ranks), 0, layout.fused_layers)
        if plan.is_tiled
        else None
        for chunk, plan in enumerate(plans)
    ]
    count = max(chunk for chunk, grid in enumerate(grids) if grid) + 1
    first = plans[0].trace.nodes[0]
    if first.kind == "Flatten":
        raise LayoutError(
            f"{plans[0].trace.describe(0)} flattens the image, so there is nothing to tile"
        )
    try:
        _run_in_turn(skeleton, plans[:count], grids[:count], batch, precision)
    except (LayoutError, TypeError, AttributeError) as error:
        node = getattr(error, "__notes__", ["the model"])[-1].removeprefix("in ")
        verdict = "" if isinstance(error, LayoutError) else " cannot be split into tiles"
        where = f". See {line}" if (line := line_of(error)) not in node else ""
        raise LayoutError(f"{node}{verdict}: {error}{where}") from None
