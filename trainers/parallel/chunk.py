"""The forward and backward passes of one model chunk."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from rungway.trainers.parallel.batches import Batch, arguments, image_of, open_dataclasses
from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.compiling import compiled
from rungway.trainers.parallel.distributed import Group
from rungway.trainers.parallel.halos import Grid, Patch, gather
from rungway.trainers.parallel.lines import call_model
from rungway.trainers.parallel.normalization import SyncBatchNormMode
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.recomputation import recomputed
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tiles import Tile, across_a_cut
from rungway.trainers.parallel.tracing.interception import Function, blocks_of, wrapping
from rungway.trainers.parallel.tracing.partial import NodeResults, PartialRun, Span, spec_of
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import ActivationSpec, Node

Stash = dict[nn.Parameter, Tensor]
"""PipeDream's stashed weights: the earlier values to use in place of the current ones."""


class ChunkShapes(NamedTuple):
    """What later chunks must know of a chunk, for batches of one shape."""

    results: tuple[NodeResults, ...]
    outputs: tuple[ActivationSpec, ...]


class ForwardContext(NamedTuple):
    """What one micro-batch's forward pass depends on, besides its inputs."""

    own_samples: int
    samples: int  # of the micro-batch, over all ranks
    counts: bool  # False for the dummy sample of a rank that has none
    seed: tuple[int, ...]
    stash: Stash | None
    earlier: Sequence[ChunkShapes]


@dataclass
class SavedActivations:
    """What a forward pass gives, and keeps for its backward pass."""

    context: ForwardContext
    inputs: list[Tensor]
    outputs: Any
    """The tensors that cross the next cut, or the last chunk's outputs of the model."""
    shapes: ChunkShapes


class ModelChunk:
    """Consecutive nodes of the model that one rank runs as a unit of the pipeline."""

    def __init__(
        self,
        model: nn.Module,
        plan: ChunkPlan,
        grid: Grid | None,
        statistics: tuple[Group, Group],
        precision: Precision,
        device: torch.device,
        recomputes: bool = False,
        skeleton: Skeleton | None = None,
    ) -> None:
        """`statistics` are BatchNorm's groups for tiles and for whole samples.

        For a rehearsal, `model` is that of `skeleton`.
        """
        self.plan = plan
        self._model, self._grid, self._statistics = model, grid, statistics
        self._precision, self._device, self._skeleton = precision, device, skeleton
        self._is_whole = plan.is_first and plan.is_last and not skeleton
        self._blocks = blocks_of(model, plan.trace.blocks)
        self._own_blocks = blocks_of(model, plan.block_names)
        self._recomputed = blocks_of(model, _worth_recomputing(plan)) if recomputes else {}
        self._compiled = compiled(_call) if plan.is_compiled else None

    def forward(
        self, batch: Batch | None, inputs: Sequence[Tensor], context: ForwardContext
    ) -> SavedActivations:
        """Run the chunk on one micro-batch. `inputs` are this rank's parts of what crosses in."""
        plan, trace = self.plan, self.plan.trace
        specs = context.earlier[-1].outputs if context.earlier else ()
        received = {
            number: self._entered(tensor, number, spec)
            for number, tensor, spec in zip(plan.inputs, inputs, specs, strict=True)
        }
        run = None
        if not self._is_whole:
            run = PartialRun(
                Span(trace, plan.nodes, plan.is_last),
                [results for chunk in context.earlier for results in chunk.results],
                received,
                context.own_samples,
                self._device,
                functools.partial(self._reseed, context.seed),
                self._skeleton,
            )
        args, kwargs = self._arguments(batch, run)
        seed_at(self._device, *context.seed)
        with self._surroundings(context), self._wrappers(context):
            if run:
                outputs = run.run(self._model, self._blocks, args, kwargs)
            elif self._compiled:
                outputs = self._compiled(self._model, *args, **kwargs)
            else:
                outputs = call_model(self._model, args, kwargs)
        if plan.is_last or not run:
            open_dataclasses(outputs)
            if self._grid:
                outputs = tree_map_only(Tile, lambda tile: gather(tile.patch), outputs)
            return SavedActivations(context, list(inputs), outputs, ChunkShapes((), ()))
        crossing = [(across_a_cut(run.activations[n]), trace.activations[n]) for n in plan.outputs]
        shapes = ChunkShapes(
            tuple(run.results), tuple(spec_of(*pair, context.own_samples) for pair in crossing)
        )
        outputs = [v.patch.own().local if isinstance(v, Tile) else v for v, _ in crossing]
        return SavedActivations(context, list(inputs), outputs, shapes)

    def _entered(self, tensor: Tensor, number: int, spec: ActivationSpec) -> Tensor | Tile:
        activation = self.plan.trace.activations[number]
        tensor.requires_grad_(activation.needs_gradient and torch.is_grad_enabled())
        if self._grid and activation.is_image:
            return self._tile(tensor, spec.shape[2:])
        # Autograd forbids the model to change a leaf in place.
        return tensor.clone() if tensor.requires_grad else tensor

    def _tile(self, own: Tensor, size: tuple[int, ...]) -> Tile:
        assert self._grid
        return Tile(Patch(own, size, self._grid.owned(size), self._grid))

    def _arguments(self, batch: Batch | None, run: PartialRun | None) -> tuple[Any, Any]:
        if batch is None:  # The first block of a chain is skipped, and may only hand on its input.
            assert run
            return (run.image_if_received(),), {}
        given = arguments(batch)
        if (image := image_of(batch)) is None or not (run or self._grid):
            return given
        entering: Any = image
        if self._grid and self.plan.is_first:
            size = tuple(image.shape[2:])
            own = image[within(self._grid.owned(size)[self._grid.index], whole(size))]
            entering = self._tile(own.clone(), size)
        entering = run.image(entering) if run else entering
        replaced: tuple[Any, Any] = tree_map(lambda v: entering if v is image else v, given)
        return replaced

    def _reseed(self, seed: tuple[int, ...], at: int) -> None:
        """Seed the generators after a node, so that no stage depends on what another one drew."""
        plan = self.plan
        if any(node.shares_a_checkpoint for node in plan.trace.nodes[at + 1 : at + 2]):
            return  # The checkpoint's second run must draw what its first one did.
        is_own_block = at in plan.nodes and plan.trace.nodes[at].is_block
        if is_own_block or at == plan.nodes.start - 1 or plan.trace.draws or self._skeleton:
            seed_at(self._device, *seed, at)

    @contextlib.contextmanager
    def _surroundings(self, context: ForwardContext) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._precision(self._device))
            if self.plan.normalizes and self._statistics[0] is not None:
                mode = SyncBatchNormMode(*self._statistics, context.counts, context.samples)
                stack.enter_context(mode)
            if context.stash:
                stack.enter_context(_swapped_in(self._model, context.stash))
            yield

    def _wrappers(self, context: ForwardContext) -> contextlib.AbstractContextManager[None]:
        def recompute(name: str, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            again = functools.partial(self._surroundings, context)
            return recomputed(self._recomputed[name], forward, (args, kwargs), again)

        if (call := self._compiled) and not self._is_whole:
            return wrapping(self._own_blocks, lambda _, /, *args, **kwargs: call(*args, **kwargs))
        return wrapping(self._recomputed, recompute)

    def backward(
        self, saved: SavedActivations, roots: Sequence[Tensor], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Backpropagate from the outputs or from a loss, and return the inputs' gradients."""
        pairs = [pair for pair in zip(roots, gradients, strict=True) if pair[0].requires_grad]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))  # type: ignore[arg-type]
        return [tensor.grad for tensor in saved.inputs]


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _worth_recomputing(plan: ChunkPlan) -> list[str]:
    """Return the blocks to run twice. The last one's backward pass comes first, so it is kept."""
    activations, calls = plan.trace.activations, [n for n in plan.own_nodes if n.is_block]

    def gains(node: Node) -> bool:
        results = (activations[number] for number in node.results if number is not None)
        return node.is_pure and any(result.needs_gradient for result in results)

    plain = {node.name for node in calls if not gains(node)}
    return [node.name for node in calls[:-1] if node.name not in plain]


@contextlib.contextmanager
def _swapped_in(model: nn.Module, stash: Stash) -> Iterator[None]:
    places = [
        (module._parameters, name, weight)
        for module in model.modules()
        for name, weight in module._parameters.items()
        if weight is not None and weight in stash
    ]
    for weights, name, weight in places:
        weights[name] = stash[weight]  # type: ignore[assignment]
    try:
        yield
    finally:
        for weights, name, weight in places:
            weights[name] = weight
