"""Cuts a model into the chunks of a layout, or explains why the layout cannot train it exactly."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.blocks import (
    HOW_TO_LIST,
    ActivationSpec,
    BlockInspection,
    Precision,
    activation_spec,
    check_chain,
    copy_sharing_weights,
    inspect_blocks,
    list_blocks,
    on_device_if_it_fits,
)
from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.halos import Grid, Patch
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.tensor import TensorGroup, TensorSplitter
from rungway.trainers.parallel.tiles import Tile

# Block timings by model and input, so that a resumed trial is cut as it was before.
_timings: dict[str, list[float]] = {}


@dataclasses.dataclass(frozen=True)
class ChunkPlan:
    """The blocks of one model chunk, with what goes into it and comes out of it."""

    blocks: range
    input: ActivationSpec
    output: ActivationSpec
    is_tiled: bool
    gives_tiles: bool
    normalizes: bool
    looped: frozenset[str]
    """The names of its Sequentials whose layers tensor parallelism must not pair up."""
    is_compiled: bool = False


def blocks_for(model: nn.Module, layout: Layout) -> list[nn.Module]:
    """Return the blocks that the layout needs: the whole model as one, if it is not cut."""
    if layout.total_chunks == 1 and not (layout.recompute or type(model) is nn.Sequential):
        return [model]
    blocks = list_blocks(model)
    if blocks is None:
        need = "stages" if layout.total_chunks > 1 else "recomputation"
        raise LayoutError(f"a {type(model).__name__} cannot be cut up for {need}; {HOW_TO_LIST}")
    return blocks


def make_plan(
    model: nn.Module, layout: Layout, inputs: Tensor, precision: Precision, device: torch.device
) -> list[ChunkPlan]:
    """Inspect the model, and plan its chunks. `inputs` are two or more samples on the host."""
    blocks = blocks_for(model, layout)
    if blocks != [model]:
        check_chain(model, blocks, inputs[:2], device)
    is_tiled = any(stage.splits_image for stage in layout.stages)
    key = f"{model!r} {inputs.shape} {inputs.dtype} {device}"
    must_time = layout.total_chunks > 1 and layout.cuts is None and key not in _timings
    inspections = inspect_blocks(
        blocks, inputs if must_time else inputs[:2], precision, must_time, is_tiled, device
    )
    if must_time:
        _timings[key] = [inspection.seconds for inspection in inspections]
    activations = check_blocks(model, blocks, inputs, inspections, layout)
    if layout.total_chunks > 1 and layout.cuts is None:
        layout = dataclasses.replace(layout, cuts=balance(_timings[key], activations, layout))
    return plan_chunks(blocks, inspections, activations, layout, precision, device)


def plan_chunks(
    blocks: list[nn.Module],
    inspections: list[BlockInspection],
    activations: list[ActivationSpec | None],
    layout: Layout,
    precision: Precision,
    device: torch.device,
) -> list[ChunkPlan]:
    """Plan each chunk between the layout's cuts."""
    cuts = layout.cuts or ()
    plans = [
        _plan_chunk(
            chunk, range(start, stop), blocks, inspections, activations, layout, precision, device
        )
        for chunk, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(blocks)]))
    ]
    _check_sharing([[blocks[at] for at in plan.blocks] for plan in plans], layout)
    return plans


def _name(blocks: list[nn.Module], at: int) -> str:
    kind = type(blocks[at]).__name__
    return f"block {at} ({kind})" if len(blocks) > 1 else f"the model ({kind})"


def check_blocks(
    model: nn.Module,
    blocks: list[nn.Module],
    inputs: Tensor,
    inspections: list[BlockInspection],
    layout: Layout,
) -> list[ActivationSpec | None]:
    """Raise `LayoutError` if a block cannot be trained exactly under the layout.

    Return the activations that enter each block, followed by those that leave the last.
    """
    if inspections[-1].output is None:
        raise LayoutError("the model must return one tensor, with the samples first")
    splits_batches = layout.data > 1 or any(stage.ranks > 1 for stage in layout.stages)
    for at, inspection in enumerate(inspections):
        if inspection.uses_foreign_weights and len(blocks) > 1:
            raise LayoutError(
                f"{_name(blocks, at)} uses a weight that is not among its own parameters, so no "
                "rank would train it; make it an attribute of that block"
            )
        if inspection.norm_refusal and splits_batches:
            raise LayoutError(f"{_name(blocks, at)} {inspection.norm_refusal}")
        if inspection.mixes_samples and (splits_batches or layout.microbatches > 1):
            raise LayoutError(
                f"{_name(blocks, at)} mixes the samples of a batch, other than by BatchNorm, so "
                "the batch cannot be split; use only `layer` and `tensor`, and one micro-batch"
            )
        if inspection.has_other_state and (splits_batches or layout.bidirectional):
            raise LayoutError(
                f"{_name(blocks, at)} changes a buffer as it trains, and its copies would drift "
                "apart; use only `layer` and `tensor`"
            )
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise LayoutError("use plain BatchNorm in place of SyncBatchNorm; it spans the ranks")
        if layout.bidirectional and isinstance(module, BatchNorm) and module.momentum is None:
            raise LayoutError("under `bidirectional`, BatchNorm needs a momentum; give it one")
    if layout.tensor > 1:
        splitter = TensorSplitter(model, TensorGroup(0, layout.tensor, None))
        if not any(splitter.can_split(layer) for block in blocks for layer in block.modules()):
            raise LayoutError(
                f"no layer can be split {layout.tensor} ways by `tensor`: it needs an nn.Linear "
                "or an nn.MultiheadAttention with as many outputs or heads, and no tied weights"
            )
    return [
        activation_spec(inputs, len(inputs)),
        *(inspection.output for inspection in inspections),
    ]


def _check_sharing(chunks: list[list[nn.Module]], layout: Layout) -> None:
    """Refuse weights and BatchNorms that two chunks share, where that would not be exact."""
    modules = [nn.ModuleList(chunk) for chunk in chunks]
    for one, other in itertools.combinations(modules, 2):
        if layout.schedule == "pipedream" and not set(one.parameters()).isdisjoint(
            other.parameters()
        ):
            raise LayoutError(
                "under pipedream, stages update apart and cannot tie weights; use 1f1b"
            )
        norms = {module for module in one.modules() if isinstance(module, BatchNorm)}
        if not norms.isdisjoint(other.modules()):
            raise LayoutError("two stages use the same BatchNorm; set `cuts` to keep it in one")


def balance(
    seconds: list[float], activations: list[ActivationSpec | None], layout: Layout
) -> tuple[int, ...]:
    """Return the cuts that minimize the time of the slowest chunk."""
    elapsed = [0.0, *itertools.accumulate(seconds)]
    places = [at for at in range(1, len(seconds)) if activations[at]]
    if len(places) + 1 < layout.total_chunks:
        raise LayoutError(
            f"the model can be cut into at most {len(places) + 1} chunks, between blocks that "
            f"pass one tensor, but this layout needs {layout.total_chunks}"
        )

    @functools.cache
    def best(chunk: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """Return the slowest chunk's time from here on, a sum of squares for ties, and the cuts."""
        stage, activation = layout.stage_of(chunk), activations[start]
        is_last = chunk == layout.total_chunks - 1
        options = [(math.inf, math.inf, ())]
        if (
            layout.lists_stages
            and stage.splits_image
            and chunk
            and not (activation and activation.is_image)
        ):
            return options[0]
        for stop in [len(seconds)] if is_last else (at for at in places if at > start):
            own = (elapsed[stop] - elapsed[start]) / stage.ranks
            slowest, squares, cuts = (0, 0, ()) if is_last else best(chunk + 1, stop)
            options.append((max(own, slowest), own * own + squares, (stop, *cuts)))  # type: ignore[arg-type]
        return min(options)

    slowest, _, cuts = best(0, 0)
    if slowest == math.inf:
        raise LayoutError("too few blocks take an image for the stages that are to split one")
    return cuts[:-1]


def _plan_chunk(
    chunk: int,
    span: range,
    blocks: list[nn.Module],
    inspections: list[BlockInspection],
    activations: list[ActivationSpec | None],
    layout: Layout,
    precision: Precision,
    device: torch.device,
) -> ChunkPlan:
    if not span or span.stop > len(blocks):
        raise LayoutError(
            f"parallel.cuts must lie below {len(blocks)}, the model's number of blocks"
        )
    input, output, stage = activations[span.start], activations[span.stop], layout.stage_of(chunk)
    if input is None or output is None:
        raise LayoutError(
            f"no cut can follow {_name(blocks, span.stop - 1)}: it does not give one tensor with "
            "the samples first"
        )
    # Past the last image, the ranks that `spatial` gives every stage split the batch instead.
    is_tiled = stage.splits_image and stage.ranks > 1
    if is_tiled and not input.is_image and (chunk == 0 or layout.lists_stages):
        raise LayoutError(
            f"{_name(blocks, span.start)} takes samples of shape {input.shape}, which are not "
            "images of (channels, height, width) to cut into tiles; split the batch instead"
        )
    is_tiled &= input.is_image
    gives_tiles = False
    if is_tiled:
        grid = Grid(layout.grid(stage.ranks), 0, layout.fused_layers)
        dry_run = functools.partial(_dry_run_tile, span, blocks, activations, grid, precision)
        gives_tiles = on_device_if_it_fits(dry_run, device)
    gives_tiles &= chunk < layout.total_chunks - 1  # The loss is given whole samples.
    normalizes = any(inspections[at].normalizes for at in span)
    looped = {
        f"{n}.{name}".rstrip(".") for n, at in enumerate(span) for name in inspections[at].looped
    }
    return ChunkPlan(span, input, output, is_tiled, gives_tiles, normalizes, frozenset(looped))


@torch.no_grad()
def _dry_run_tile(
    span: range,
    blocks: list[nn.Module],
    activations: list[ActivationSpec | None],
    grid: Grid,
    precision: Precision,
    device: torch.device,
) -> bool:
    """Run the blocks on one tile with blank halos, and return whether they give tiles.

    Any operation that cannot be tiled raises `LayoutError` here, before training starts.
    """
    activation = activations[span.start]
    assert activation
    size = activation.shape[1:]
    regions = grid.owned(size)
    blank = torch.zeros((), dtype=activation.dtype, device=device).expand(2, *activation.shape)
    value: Any = Tile(Patch(blank[within(regions[0], whole(size))].clone(), size, regions, grid))
    for at in span:
        try:
            with precision(blank.device):
                value = copy_sharing_weights(blocks[at], blank.device).train()(value)
        except LayoutError as error:
            raise LayoutError(f"{_name(blocks, at)}: {error}") from None
        except (TypeError, AttributeError) as error:
            raise LayoutError(f"{_name(blocks, at)} cannot be split into tiles: {error}") from None
        if at == 0 and isinstance(blocks[0], nn.Flatten):
            raise LayoutError(
                f"{_name(blocks, at)} flattens the image, so there is nothing to tile"
            )
    return isinstance(value, Tile)


def check_loss(
    loss: Callable[[Tensor, Tensor], Tensor], output: ActivationSpec, targets: Tensor
) -> None:
    """Raise `LayoutError` unless the loss of a batch is the mean of its samples' losses.

    Ranks and micro-batches take a weighted sum of their losses, which is right only for a mean.
    """
    dtype = torch.promote_types(output.dtype, torch.float32)
    outputs = torch.rand(len(targets), *output.shape, dtype=dtype, device=targets.device)
    parts = [float(loss(outputs[n : n + 1], targets[n : n + 1])) for n in range(len(targets))]
    together = float(loss(outputs, targets))
    is_mean = abs(sum(parts) / len(parts) - together) <= 1e-4 * max(map(abs, parts))
    if math.isfinite(together) and not is_mean:
        raise LayoutError(
            "the loss of a batch is not the mean of its samples' losses, so the batch cannot be "
            "split; do not sum, and divide class weights by the batch's size"
        )
