"""From a model and a layout to the pieces that the ranks train, or to why they cannot."""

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
    Finding,
    Flow,
    Precision,
    check_chain,
    flow_of,
    list_blocks,
    stand_in_for,
    survey,
)
from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.halos import Grid, Patch
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.tensor import Lanes, Splitter
from rungway.trainers.parallel.tiles import Tile

_timings: dict[str, list[float]] = {}  # by model and input, so that a resume is cut as before


@dataclasses.dataclass(frozen=True)
class PiecePlan:
    blocks: range
    input: Flow
    output: Flow
    is_tiled: bool
    gives_tiles: bool
    normalizes: bool
    looped: frozenset[str]
    """The Sequentials in it, by name, whose layers `tensor` must not pair up."""


def blocks_for(model: nn.Module, layout: Layout) -> list[nn.Module]:
    if layout.pieces == 1 and not (layout.recompute or type(model) is nn.Sequential):
        return [model]
    blocks = list_blocks(model)
    if blocks is None:
        need = "stages" if layout.pieces > 1 else "recomputation"
        raise LayoutError(f"a {type(model).__name__} cannot be cut up for {need}; {HOW_TO_LIST}")
    return blocks


def make_plan(
    model: nn.Module, layout: Layout, inputs: Tensor, precision: Precision, device: torch.device
) -> list[PiecePlan]:
    """`inputs` are two or more samples, on the host."""
    blocks = blocks_for(model, layout)
    if blocks != [model]:
        check_chain(model, blocks, inputs[:2])
    # A block fits the device, unless it is itself to be split.
    is_tiled = any(stage.splits_image for stage in layout.stages)
    inputs = inputs if is_tiled or layout.tensor > 1 else inputs.to(device)
    key = f"{model!r} {inputs.shape} {inputs.dtype} {inputs.device}"
    must_time = layout.pieces > 1 and layout.cuts is None and key not in _timings
    findings = survey(blocks, inputs if must_time else inputs[:2], precision, must_time, is_tiled)
    if must_time:
        _timings[key] = [finding.seconds for finding in findings]
    flows = check_blocks(model, blocks, inputs, findings, layout)
    if layout.pieces > 1 and layout.cuts is None:
        layout = dataclasses.replace(layout, cuts=balance(_timings[key], flows, layout))
    return plan_pieces(blocks, findings, flows, layout, precision)


def plan_pieces(
    blocks: list[nn.Module],
    findings: list[Finding],
    flows: list[Flow | None],
    layout: Layout,
    precision: Precision,
) -> list[PiecePlan]:
    cuts = layout.cuts or ()
    plans = [
        _plan_piece(piece, range(start, stop), blocks, findings, flows, layout, precision)
        for piece, (start, stop) in enumerate(itertools.pairwise([0, *cuts, len(blocks)]))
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
    findings: list[Finding],
    layout: Layout,
) -> list[Flow | None]:
    """Returns what goes into each block, and out of the last."""
    if findings[-1].output is None:
        raise LayoutError("the model must return one tensor, with the samples first")
    splits_batches = layout.data > 1 or any(stage.ranks > 1 for stage in layout.stages)
    for at, finding in enumerate(findings):
        if finding.has_strange_weights and len(blocks) > 1:
            raise LayoutError(
                f"{_name(blocks, at)} uses a weight that is not among its own parameters, so no "
                "rank would train it; make it an attribute of that block"
            )
        if finding.norm_fault and splits_batches:
            raise LayoutError(f"{_name(blocks, at)} {finding.norm_fault}")
        if finding.mixes_samples and (splits_batches or layout.microbatches > 1):
            raise LayoutError(
                f"{_name(blocks, at)} mixes the samples of a batch, other than by BatchNorm, so "
                "the batch cannot be split; use only `layer` and `tensor`, and one micro-batch"
            )
        if finding.has_other_state and (splits_batches or layout.bidirectional):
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
        splitter = Splitter(model, Lanes(0, layout.tensor, None))
        if not any(splitter.can_split(layer) for block in blocks for layer in block.modules()):
            raise LayoutError(
                f"no layer can be split {layout.tensor} ways by `tensor`: it needs an nn.Linear "
                "or an nn.MultiheadAttention with as many outputs or heads, and no tied weights"
            )
    return [flow_of(inputs, len(inputs)), *(finding.output for finding in findings)]


def _check_sharing(pieces: list[list[nn.Module]], layout: Layout) -> None:
    modules = [nn.ModuleList(piece) for piece in pieces]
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


def balance(seconds: list[float], flows: list[Flow | None], layout: Layout) -> tuple[int, ...]:
    """The cuts that make the slowest piece the quickest."""
    elapsed = [0.0, *itertools.accumulate(seconds)]
    places = [at for at in range(1, len(seconds)) if flows[at]]
    if len(places) + 1 < layout.pieces:
        raise LayoutError(
            f"the model can be cut into at most {len(places) + 1} pieces, between blocks that "
            f"pass one tensor, but this layout needs {layout.pieces}"
        )

    @functools.cache
    def best(piece: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """The slowest piece from here on, then the sum of squares to break ties, and the cuts."""
        stage, flow = layout.stage_of(piece), flows[start]
        is_last = piece == layout.pieces - 1
        options = [(math.inf, math.inf, ())]
        if layout.lists_stages and stage.splits_image and piece and not (flow and flow.is_image):
            return options[0]
        for stop in [len(seconds)] if is_last else (at for at in places if at > start):
            own = (elapsed[stop] - elapsed[start]) / stage.ranks
            slowest, squares, cuts = (0, 0, ()) if is_last else best(piece + 1, stop)
            options.append((max(own, slowest), own * own + squares, (stop, *cuts)))  # type: ignore[arg-type]
        return min(options)

    slowest, _, cuts = best(0, 0)
    if slowest == math.inf:
        raise LayoutError("too few blocks take an image for the stages that are to split one")
    return cuts[:-1]


def _plan_piece(
    piece: int,
    span: range,
    blocks: list[nn.Module],
    findings: list[Finding],
    flows: list[Flow | None],
    layout: Layout,
    precision: Precision,
) -> PiecePlan:
    if not span or span.stop > len(blocks):
        raise LayoutError(
            f"parallel.cuts must lie below {len(blocks)}, the model's number of blocks"
        )
    input, output, stage = flows[span.start], flows[span.stop], layout.stage_of(piece)
    if input is None or output is None:
        raise LayoutError(
            f"no cut can follow {_name(blocks, span.stop - 1)}: it does not give one tensor with "
            "the samples first"
        )
    # Past the last image, the ranks that `spatial` gives every stage split the batch instead.
    is_tiled = stage.splits_image and stage.ranks > 1
    if is_tiled and not input.is_image and (piece == 0 or layout.lists_stages):
        raise LayoutError(
            f"{_name(blocks, span.start)} takes samples of shape {input.shape}, which are not "
            "images of (channels, height, width) to cut into tiles; split the batch instead"
        )
    is_tiled &= input.is_image
    gives_tiles = is_tiled and _rehearse(
        span, blocks, flows, Grid(layout.grid(stage.ranks), 0, layout.fused_layers), precision
    )
    gives_tiles &= piece < layout.pieces - 1  # The loss is given whole samples.
    normalizes = any(findings[at].normalizes for at in span)
    looped = {
        f"{n}.{name}".rstrip(".") for n, at in enumerate(span) for name in findings[at].looped
    }
    return PiecePlan(span, input, output, is_tiled, gives_tiles, normalizes, frozenset(looped))


@torch.no_grad()
def _rehearse(
    span: range, blocks: list[nn.Module], flows: list[Flow | None], grid: Grid, precision: Precision
) -> bool:
    """Runs one tile with blank halos, which meets every refusal. Says whether tiles come out."""
    flow = flows[span.start]
    assert flow
    size = flow.shape[1:]
    regions = grid.owned(size)
    blank = torch.zeros((), dtype=flow.dtype).expand(2, *flow.shape)
    value: Any = Tile(Patch(blank[within(regions[0], whole(size))].clone(), size, regions, grid))
    for at in span:
        try:
            with precision(blank.device):
                value = stand_in_for(blocks[at], blank.device).train()(value)
        except LayoutError as error:
            raise LayoutError(f"{_name(blocks, at)}: {error}") from None
        except (TypeError, AttributeError) as error:
            raise LayoutError(f"{_name(blocks, at)} cannot be split into tiles: {error}") from None
        if at == 0 and isinstance(blocks[0], nn.Flatten):
            raise LayoutError(
                f"{_name(blocks, at)} flattens the image, so there is nothing to tile"
            )
    return isinstance(value, Tile)


def check_loss(loss: Callable[[Tensor, Tensor], Tensor], output: Flow, targets: Tensor) -> None:
    """Ranks and micro-batches add their losses up by weight, which holds only for a mean."""
    outputs = torch.rand(
        len(targets), *output.shape, dtype=torch.promote_types(output.dtype, torch.float32)
    )
    parts = [float(loss(outputs[n : n + 1], targets[n : n + 1])) for n in range(len(targets))]
    together = float(loss(outputs, targets))
    is_mean = abs(sum(parts) / len(parts) - together) <= 1e-4 * max(map(abs, parts))
    if math.isfinite(together) and not is_mean:
        raise LayoutError(
            "the loss of a batch is not the mean of its samples' losses, so the batch cannot be "
            "split; do not sum, and divide class weights by the batch's size"
        )
