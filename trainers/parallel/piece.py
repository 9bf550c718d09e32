"""A run of blocks on one rank: its forward pass, and the backward pass that belongs to it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rungway.trainers.parallel.blocks import Precision
from rungway.trainers.parallel.boxes import extent, within
from rungway.trainers.parallel.halos import Grid, Patch, gather
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.network import Group
from rungway.trainers.parallel.normalization import SharedStatistics
from rungway.trainers.parallel.placement import Part
from rungway.trainers.parallel.planning import PiecePlan
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.tiles import Tile

Stash = dict[nn.Parameter, Tensor]
"""Earlier values to use in place of the weights."""


class Pass(NamedTuple):
    """What one micro-batch's forward pass depends on, besides its input."""

    part: Part
    counts: bool  # False for the spare sample of a replica that has none
    seed: tuple[int, ...]
    stash: Stash | None


@dataclass
class Tape:
    """What a backward pass needs. Under recomputation, that is the inputs of the earlier blocks."""

    details: Pass
    skipped: list[tuple[int, Any]]
    entry: Any
    output: Tensor


def tensors_in(value: Any) -> list[Tensor]:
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
    return _on_tensors(value, lambda t: t.detach().requires_grad_(t.is_floating_point()))


def changeable(value: Any) -> Any:
    """A block may work in place, which a leaf forbids and a saved input must not suffer."""
    return Tile(value.patch) if isinstance(value, Tile) else _on_tensors(value, Tensor.clone)


class Piece:
    def __init__(
        self,
        blocks: nn.Sequential,
        plan: PiecePlan,
        grid: Grid | None,
        statistics: tuple[Group, Group],
        precision: Precision,
        recomputes: bool,
    ) -> None:
        """`statistics` are the ranks that share BatchNorm's: on tiles, and on whole samples."""
        self.blocks = blocks
        self.plan = plan
        self._grid = grid
        self._statistics = statistics
        self._precision = precision
        self._recomputes = recomputes

    def forward(self, input: Tensor, details: Pass) -> Tape:
        """The tape's output is the part that this rank owns."""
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
                    value = as_leaves(self._run(range(at, at + 1), changeable(value), details))
            indices = indices[-1:]
        is_leaf = bool(skipped) or input.requires_grad
        output = self._run(indices, changeable(value) if is_leaf else value, details)
        return Tape(details, skipped, value, self._owned(output, details.part))

    def _run(self, indices: range, value: Any, details: Pass) -> Any:
        device = tensors_in(value)[0].device
        shared: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.plan.normalizes and self._statistics[0] is not None:
            shared = SharedStatistics(
                *self._statistics, details.counts and details.part.owns_samples
            )
        with self._precision(device), shared:
            for at in indices:
                block = self.blocks[at]
                seed_at(device, *details.seed, self.plan.blocks[at])
                if details.stash is None:
                    value = block(value)
                else:
                    stashed = {
                        n: details.stash[w]
                        for n, w in block.named_parameters()
                        if w in details.stash
                    }
                    value = torch.func.functional_call(block, stashed, (value,))
        return value

    def _owned(self, output: Any, part: Part) -> Tensor:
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

    def backward(self, tape: Tape, root: Tensor, gradient: Tensor | None) -> Tensor | None:
        """From `root`, the tape's output or a loss of it. Returns the gradient of the input."""
        if root.requires_grad:
            torch.autograd.backward(root, gradient)
        entry = tape.entry
        while tape.skipped:
            at, earlier = tape.skipped.pop()
            buffers = [(buffer, buffer.clone()) for buffer in self.blocks[at].buffers()]
            again = self._run(range(at, at + 1), changeable(earlier), tape.details)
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
