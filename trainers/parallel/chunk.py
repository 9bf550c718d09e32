"""The forward and backward passes of one model chunk, with optional recomputation."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rungway.trainers.parallel.blocks import Precision
from rungway.trainers.parallel.boxes import extent, within
from rungway.trainers.parallel.compiling import compiled
from rungway.trainers.parallel.distributed import Group
from rungway.trainers.parallel.halos import Grid, Patch, gather
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.normalization import SyncBatchNormMode
from rungway.trainers.parallel.placement import LocalPart
from rungway.trainers.parallel.planning import ChunkPlan
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.tiles import Tile

Stash = dict[nn.Parameter, Tensor]
"""PipeDream's stashed weights: the earlier values to use in place of the current ones."""


class ForwardContext(NamedTuple):
    """What one micro-batch's forward pass depends on, besides its input."""

    part: LocalPart
    counts: bool  # False for the dummy sample of a replica that has none
    seed: tuple[int, ...]
    stash: Stash | None
    samples: int  # of the micro-batch, over all data replicas


@dataclass
class SavedActivations:
    """What a forward pass keeps for its backward pass.

    Under recomputation, `skipped` holds the inputs of the blocks whose graphs were dropped.
    """

    context: ForwardContext
    skipped: list[tuple[int, Any]]
    entry: Any
    output: Tensor


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a nested value, including the local part of each tile."""
    found: list[Tensor] = []
    _on_tensors(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _on_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    def on_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tile):
            return Tile(leaf.patch._replace(local=change(leaf.patch.local)))
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(on_leaf, value)


def as_leaves(value: Any) -> Any:
    """Detach the tensors in a nested value, so that they collect gradients of their own."""
    return _on_tensors(value, lambda t: t.detach().requires_grad_(t.is_floating_point()))


def mutable_copy(value: Any) -> Any:
    """Return a copy that a block may change in place.

    Autograd forbids in-place changes to a leaf, and they would corrupt a saved input.
    """
    return Tile(value.patch) if isinstance(value, Tile) else _on_tensors(value, Tensor.clone)


class ModelChunk:
    """Consecutive blocks of the model that one rank runs as a unit of the pipeline."""

    def __init__(
        self,
        blocks: nn.Sequential,
        plan: ChunkPlan,
        grid: Grid | None,
        statistics: tuple[Group, Group],
        precision: Precision,
        recomputes: bool,
    ) -> None:
        """Wrap the blocks. `statistics` are BatchNorm's groups for tiles and for whole samples."""
        self.blocks = blocks
        self.plan = plan
        self._grid = grid
        self._statistics = statistics
        self._precision = precision
        self._recomputes = recomputes
        self._compiled = compiled(blocks) if plan.is_compiled else None

    def forward(self, input: Tensor, context: ForwardContext) -> SavedActivations:
        """Run the blocks on one micro-batch. The output is the part that this rank owns."""
        input.requires_grad_(self.plan.input.needs_gradient and torch.is_grad_enabled())
        value: Any = input
        if self._grid:
            size = self.plan.input.shape[1:]
            value = Tile(Patch(input, size, self._grid.owned(size), self._grid))
        indices, skipped = range(len(self.blocks)), []
        if self._recomputes and torch.is_grad_enabled():
            # The last block's backward pass comes first, so its graph is worth keeping.
            for at in indices[:-1]:
                skipped.append((at, value))
                with torch.no_grad():
                    value = as_leaves(self._run(range(at, at + 1), mutable_copy(value), context))
            indices = indices[-1:]
        is_leaf = bool(skipped) or input.requires_grad
        output = self._run(indices, mutable_copy(value) if is_leaf else value, context)
        return SavedActivations(context, skipped, value, self._owned(output, context.part))

    def _run(self, indices: range, value: Any, context: ForwardContext) -> Any:
        device = tensors_in(value)[0].device
        shared: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.plan.normalizes and self._statistics[0] is not None:
            shared = SyncBatchNormMode(
                *self._statistics, context.counts and context.part.owns_samples, context.samples
            )
        with self._precision(device), shared:
            if self._compiled:
                seed_at(device, *context.seed, self.plan.blocks[0])
                return self._compiled(value)
            for at in indices:
                block = self.blocks[at]
                seed_at(device, *context.seed, self.plan.blocks[at])
                if context.stash is None:
                    value = block(value)
                else:
                    stashed = {
                        n: context.stash[w]
                        for n, w in block.named_parameters()
                        if w in context.stash
                    }
                    value = torch.func.functional_call(block, stashed, (value,))
        return value

    def _owned(self, output: Any, part: LocalPart) -> Tensor:
        owned: Tensor
        if self.plan.gives_tiles:
            owned = output.patch.own().local
        else:
            whole = gather(output.patch) if isinstance(output, Tile) else output
            owned = whole[within(part.output[:1], part.input[:1])[1]]
        if tuple(owned.shape) != extent(part.output):
            raise LayoutError(
                f"block {self.plan.blocks[-1]} gave samples of shape {tuple(output.shape[1:])} "
                f"after {self.plan.output.shape}; a split model needs one shape for all its batches"
            )
        return owned

    def backward(
        self, saved: SavedActivations, root: Tensor, gradient: Tensor | None
    ) -> Tensor | None:
        """Backpropagate from `root`, and return the gradient of the chunk's input.

        `root` is the saved output, or a loss computed from it.
        """
        if root.requires_grad:
            torch.autograd.backward(root, gradient)
        entry = saved.entry
        while saved.skipped:
            at, earlier = saved.skipped.pop()
            buffers = [(buffer, buffer.clone()) for buffer in self.blocks[at].buffers()]
            again = self._run(range(at, at + 1), mutable_copy(earlier), saved.context)
            pairs = [
                (output, leaf.grad)
                for output, leaf in zip(tensors_in(again), tensors_in(entry), strict=True)
                if output.requires_grad and leaf.grad is not None
            ]
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))  # type: ignore[arg-type]
            for buffer, before in buffers:  # Running statistics count each micro-batch once.
                buffer.data.copy_(before)
            entry = earlier
        return tensors_in(entry)[0].grad
