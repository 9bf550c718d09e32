"""The record of one forward pass: its nodes, its activations, and where it cannot be cut."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec, tree_structure

INPUT = -1
"""Stands for the node that made the model's input."""


class ActivationSpec(NamedTuple):
    """The shape and type of an activation, for a batch of one sample."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    sample_dims: tuple[int, ...]
    """The dimensions that grow with the number of samples."""
    is_tile: bool = False

    def shape_for(self, samples: int) -> tuple[int, ...]:
        return tuple(n * samples if d in self.sample_dims else n for d, n in enumerate(self.shape))


@dataclass
class Activation:
    """A tensor that a node returned, or the images that the model was given."""

    producer: int
    last_use: int
    shape: tuple[int, ...]  # for the two samples of the trace
    dtype: torch.dtype
    sample_dims: tuple[int, ...] = ()
    needs_gradient: bool = False
    is_shared: bool = False
    """Whether it is the same for any samples, as a table of positions is."""

    @property
    def has_plain_samples(self) -> bool:
        """Whether one dimension has just one entry for each sample."""
        return [self.shape[dim] for dim in self.sample_dims] == [2]

    @property
    def is_image(self) -> bool:
        is_batch = len(self.shape) == 4 and self.sample_dims == (0,) and self.has_plain_samples
        return is_batch and self.dtype.is_floating_point and math.prod(self.shape[2:]) > 1

    @property
    def size(self) -> int:
        """The bytes of one sample."""
        return math.prod(self.shape) * self.dtype.itemsize // 2


@dataclass
class Node:
    """A call of a block, or an operation between two blocks."""

    name: str
    """The block's name in the model, or the name of the function."""
    kind: str | None  # the block's class, or None for an operation
    line: str
    call_line: str = ""
    template: Any = None
    """What it returns, with empty tensors."""
    results: list[int | None] = field(default_factory=list)
    """For each leaf of what it returns, the number of that activation if it is one."""
    passed: dict[int, int] = field(default_factory=dict)
    """The leaves that are one of its arguments, each with the position of that argument."""
    weights: set[str] = field(default_factory=set)
    normalizes: bool = False
    norm_refusal: str | None = None  # why its BatchNorms cannot be synchronized
    has_other_state: bool = False  # whether it changes a buffer that is not a BatchNorm's
    has_hooks: bool = False
    shares_a_checkpoint: bool = False
    """Whether one call of torch.utils.checkpoint holds it and the node before it."""
    is_pure: bool = True
    """Whether it takes and gives activations only as arguments and as new tensors."""

    @property
    def is_block(self) -> bool:
        return self.kind is not None

    @property
    def structure(self) -> TreeSpec:
        return tree_structure(self.template)


class Obstacle(NamedTuple):
    """A reason why no cut can lie after the node `start` and before or at the node `stop`."""

    start: int
    stop: float
    reason: str
    line: str
    module: str
    """The module whose code is at fault. As a block, it would hide the obstacle."""


@dataclass(eq=False)
class Trace:
    """What a forward pass did. A cut's position is the number of nodes before it."""

    blocks: list[str]
    is_listed: bool = False
    """Whether it ran the blocks that the model lists in turn, and not the model's `forward`."""
    is_chain: bool = False  # whether only the first node reads the batch
    nodes: list[Node] = field(default_factory=list)
    activations: list[Activation] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    outputs: list[int | None] = field(default_factory=list)
    """For each tensor that the model returns, the number of that activation if it is one."""
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    output_dims: list[tuple[int, ...]] = field(default_factory=list)
    """For each of those tensors, the dimensions that grow with the number of samples."""
    exposed: set[str] = field(default_factory=set)
    """The weights that code outside their own module's `forward` computes with."""
    looped: set[str] = field(default_factory=set)
    """The Sequentials whose layers were called one by one, with unknown code between them."""
    draws: bool = False  # whether code between the nodes draws random numbers
    draws_a_branch: bool = False
    has_other_state: bool = False  # whether code between the blocks changes a buffer
    mixer: int | None = None  # the first node that mixes the samples of a batch
    pooled_branch: str | None = None
    """The line of a branch that a number computed from all samples decides."""
    changed_weight: str | None = None  # the line at which the forward pass writes to a weight
    foreign_use: str | None = None
    """Where a weight was reached without going through the model, as by a closure."""
    loss_is_sum: bool = False  # whether the loss is a pair of a sum and a count
    tensor_plans: dict[int, Any] = field(default_factory=dict)
    """How to shard the layers, for each number of `tensor` ranks that was asked for."""

    @property
    def calls(self) -> list[int]:
        """The numbers of the nodes that are blocks."""
        return [at for at, node in enumerate(self.nodes) if node.is_block]

    def crossing(self, position: int) -> tuple[int, ...]:
        """Return the activations that a cut at this position must pass on."""
        every = enumerate(self.activations)
        return tuple(n for n, each in every if each.producer < position <= each.last_use)

    def obstacle_at(self, position: int) -> Obstacle | None:
        return next((each for each in self.obstacles if each.start < position <= each.stop), None)

    def describe(self, at: int) -> str:
        """Name a node for a message."""
        node = self.nodes[at]
        if not node.is_block:
            return f"`{node.name}` at {node.line}"
        if not node.name:
            return f"the model ({node.kind})"
        return f"block {self.calls.index(at)} ({node.kind}{f' {node.name}' * (not self.is_chain)})"

    def refusal(self, at: int, fault: str) -> str:
        """Say what is wrong with a node, and where its code is."""
        node = self.nodes[at]
        where = f". See {node.line}" if node.is_block and node.line else ""
        return f"{self.describe(at)} {fault}{where}"
