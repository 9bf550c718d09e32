"""Measures the time and memory that each block costs one rank. It needs no other process."""

import contextlib
import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map

from rungway.trainers.common.memory import tracing
from rungway.trainers.parallel.batches import Batch, arguments, image_of
from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.halos import Grid, Patch
from rungway.trainers.parallel.normalization import SyncBatchNormMode
from rungway.trainers.parallel.recomputation import local_tensors
from rungway.trainers.parallel.task import Task
from rungway.trainers.parallel.tensor import TensorGroup, TensorSplitter
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.analysis import on_device
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.timing import (
    Call,
    differentiable,
    likeness,
    now,
    time_call,
    visit_nodes,
)
from rungway.trainers.parallel.tracing.trace import Trace

_WINDOWED = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


class BlockVariant(NamedTuple):
    """How one rank's version of the blocks differs from the unsplit model."""

    tensor: int = 1
    grid: tuple[int, int] = (1, 1)
    shares_statistics: bool = False


class BlockCost(NamedTuple):
    """The seconds and bytes of one pass through a block. Each is linear in the samples."""

    forward: float
    backward: float
    input: float
    output: float
    kept: float  # saved for the backward pass, beyond what the previous block saved
    working: float  # the peak on top of that
    all_reduce_bytes: float  # in each tensor-parallel all-reduce
    # These are for the operations up to the next block. After the last, they include the loss.
    forward_after: float = 0
    backward_after: float = 0
    kept_after: float = 0
    working_after: float = 0


class BlockTraits(NamedTuple):
    """The properties of a block that do not depend on the number of samples."""

    weights: dict[int, tuple[int, bool]]  # by identity: its bytes, and whether it is trained
    keeps_input: bool
    keeps_output: bool
    tensor_all_reduces: int
    statistics_all_reduces: int
    halos: int
    can_recompute: bool = True


class ModelCosts(NamedTuple):
    """The measurements of all blocks, at one or two numbers of samples."""

    traits: list[BlockTraits]
    by_samples: dict[int, list[BlockCost]]

    def figures(self, at: int, samples: int) -> BlockCost:
        """Interpolate the cost of block `at` for a number of samples."""
        low, high = min(self.by_samples), max(self.by_samples)
        few, many = self.by_samples[low][at], self.by_samples[high][at]
        if low == high:
            return BlockCost(*(value * samples / high for value in many))
        # A cost that falls with the samples, or grows faster than they do, is noise.
        slopes = [
            min(max(b - a, 0) / (high - low), b / high) for a, b in zip(few, many, strict=True)
        ]
        return BlockCost(*(b + s * (samples - high) for b, s in zip(many, slopes, strict=True)))


class _Recorder(Communicator):
    """Stands in for a process group, and records the size of each all-reduce."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def all_reduce(self, tensor: Tensor) -> None:
        self.sizes.append(tensor.nbytes)


class BlockProfiler:
    """Profiles one block at a time, so that a model that does not fit can still be measured."""

    def __init__(self, skeleton: Skeleton, trace: Trace, variant: BlockVariant, task: Task) -> None:
        self._trace, self._variant, self._task = trace, variant, task
        self._tensor_group, self._statistics = _Recorder(), _Recorder()
        self._skeleton = skeleton.copy(task.device)
        if variant.tensor > 1:
            model = self._skeleton.model
            group = TensorGroup(0, variant.tensor, self._tensor_group)
            TensorSplitter(model, trace, group).split()
            self._skeleton = self._skeleton.copy()
            self._skeleton.values = {}  # They are whole, so the shards get random ones.

    def run(self, batch: Batch, scores: bool) -> tuple[list[BlockTraits], list[BlockCost]]:
        """Measure every block on this batch, and the loss too if it `scores`."""
        batch = on_device(batch, self._task.device)
        given = arguments(batch)
        if self._variant.grid != (1, 1) and (image := image_of(batch)) is not None:
            size, grid = image.shape[2:], Grid(self._variant.grid, 0, group=self._statistics)
            own = image[within(grid.owned(size)[0], whole(size))].clone()
            tile = Tile(Patch(own, size, grid.owned(size), grid))
            given = tree_map(lambda leaf: tile if leaf is image else leaf, given)
        measured: list[tuple[BlockTraits, BlockCost]] = []
        gaps, known = [_Operations(self._task.device)], dict[Hashable, Any]()
        impure = {node.name for node in self._trace.nodes if not node.is_pure}

        def visit(call: Call) -> None:
            if call.block is None:
                gaps[-1].add(call)
                return
            is_kept = bool(measured) and measured[-1][0].keeps_output and gaps[-1].is_empty
            if (key := (likeness(self._skeleton, call), is_kept)) not in known:
                known[key] = self._measure(call, is_kept)
            traits, figures = known[key]
            own = {"weights": _sizes(call.weights), "can_recompute": call.block not in impure}
            measured.append((traits._replace(**own), figures))
            if len(measured) > 1:  # What comes before the first block counts with it.
                gaps.append(_Operations(self._task.device))

        task = self._task
        loss = (lambda outputs: task.loss.of_batch(outputs, batch)) if scores else None
        shared: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._variant.shares_statistics:
            shared = SyncBatchNormMode(self._statistics, self._statistics, True, samples=2)
        with shared:
            visit_nodes(self._skeleton, self._trace, given, loss, task.precision, visit)
        joined = [gap.joined_to(*block) for gap, block in zip(gaps, measured, strict=True)]
        # A model whose path depends on the batch may have called more or fewer blocks this time.
        count = len(self._trace.calls)
        joined = (joined * count)[: count - 1] + joined[-1:]
        return [each[0] for each in joined], [each[1] for each in joined]

    def _measure(self, call: Call, is_kept: bool) -> tuple[BlockTraits, BlockCost]:
        """Return a block's traits and cost.

        `is_kept` says whether the previous block has already saved this one's input.
        """
        assert call.block is not None
        block = self._skeleton.model.get_submodule(call.block)
        self._tensor_group.sizes, self._statistics.sizes = [], []
        with tracing(self._task.device) as use:
            output = call.run(given := call.copy())
            is_tiled = any(isinstance(leaf, Tile) for leaf in tree_leaves(given))
            taken, made = _bytes(given), _bytes(output)
            inputs, outputs = _storages(given), _storages(output)
            is_view = not inputs.keys().isdisjoint(outputs)
            ends = [(get_gradient_edge(t), t.shape, t.dtype) for t in differentiable(output)]
            del given, output
            keeps_input, keeps_output = (
                any(r() is not None for r in s.values()) for s in (inputs, outputs)
            )
            use.mark()
            gradients = [torch.ones(s, dtype=d, device=self._task.device) for _, s, d in ends]
            if ends:
                torch.autograd.backward([edge for edge, *_ in ends], gradients)
            del gradients, ends
        tensor_all_reduces, statistics_all_reduces = (
            list(self._tensor_group.sizes),
            len(self._statistics.sizes),
        )
        forward, backward = time_call(call, self._task.device, repeats=3)
        traits = BlockTraits(
            _sizes(call.weights),
            keeps_input,
            keeps_output or (is_view and is_kept),
            len(tensor_all_reduces),
            statistics_all_reduces,
            sum(map(_has_halo, block.modules())) if is_tiled else 0,
        )
        kept = max(use.at_mark - taken * (keeps_input and is_kept), 0)
        all_reduce_bytes = sum(tensor_all_reduces) / (len(tensor_all_reduces) or 1)
        figures = BlockCost(
            forward, backward, taken, made, kept, use.peak - use.at_mark, all_reduce_bytes
        )
        return traits, figures


class _Operations:
    """Adds up the costs of the operations between two blocks."""

    def __init__(self, device: torch.device) -> None:
        self.is_empty = True
        self._device = device
        self._weights: dict[int, tuple[int, bool]] = {}
        self._forward = self._backward = self._kept = self._working = 0.0

    def add(self, call: Call) -> None:
        self.is_empty = False
        self._weights |= _sizes(call.weights)
        saved: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, torch.empty):
            output = call.run(given := call.copy())
        # Whatever uses the output next is charged for it, and weights are held anyway.
        originals = {weight.nbytes for weight in call.weights}
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        outputs, inputs = _storages(output), _storages(given)
        kept = sum(
            size
            for at, size in sizes.items()
            if at not in outputs and not (at in inputs and size in originals)
        )
        self._kept += kept
        if inputs.keys().isdisjoint(outputs):
            gradients = _bytes(differentiable(given)) + max(_bytes(output), kept)
            self._working = max(self._working, gradients)
        del given, output
        saved.clear()
        forward, backward = time_call(call, self._device, repeats=2)
        self._forward, self._backward = self._forward + forward, self._backward + backward

    def joined_to(self, traits: BlockTraits, figures: BlockCost) -> tuple[BlockTraits, BlockCost]:
        return traits._replace(weights=traits.weights | self._weights), figures._replace(
            forward_after=self._forward,
            backward_after=self._backward,
            kept_after=self._kept,
            working_after=self._working,
        )


def _sizes(weights: list[nn.Parameter]) -> dict[int, tuple[int, bool]]:
    return {id(weight): (weight.nbytes, weight.requires_grad) for weight in weights}


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in local_tensors(value))


def _storages(value: Any) -> dict[int, "weakref.ref[torch.UntypedStorage]"]:
    storages = (tensor.untyped_storage() for tensor in local_tensors(value))
    return {storage.data_ptr(): weakref.ref(storage) for storage in storages}


def _has_halo(layer: nn.Module) -> bool:
    return isinstance(layer, _WINDOWED) and layer.kernel_size not in (1, (1, 1), layer.stride)


class OptimizerCosts(NamedTuple):
    """The costs of an optimizer step. Memory is in multiples of the size of the weights."""

    seconds_a_byte: float
    seconds_a_weight: float
    state: float
    # relative to one weight, or to all on a GPU, which updates them at once
    working: float


def measure_optimizer(task: Task, largest: nn.Parameter) -> OptimizerCosts:
    """Measure the optimizer's time and memory on dummy weights."""

    def step_over(count: int, side: int) -> tuple[float, float, float]:
        weights = [
            nn.Parameter(torch.ones(side, side, dtype=largest.dtype, device=task.device))
            for _ in range(count)
        ]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer = task.make_optimizer(weights)
        optimizer.step()
        with tracing(task.device) as use:
            optimizer.step()
        began = now(task.device)
        optimizer.step()
        seconds = now(task.device) - began
        state = sum(tensor.nbytes for tensor in local_tensors(optimizer.state[weights[0]]))
        at_once = count if task.device.type == "cuda" else 1
        return seconds / count, state / weights[0].nbytes, use.peak / weights[0].nbytes / at_once

    side = math.isqrt(min(max(largest.numel(), 2**12), 2**20))
    (bare, *_), (loaded, state, working) = step_over(8, 1), step_over(4, side)
    return OptimizerCosts(
        max(loaded - bare, 0) / (side * side * largest.element_size()), bare, state, working
    )
