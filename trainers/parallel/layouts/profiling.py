"""What each block costs one rank, in time and in memory. It needs only this process."""

import contextlib
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from rungway.trainers.common.memory import tracing
from rungway.trainers.parallel.blocks import stand_in_for
from rungway.trainers.parallel.boxes import within
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.halos import Grid, Patch
from rungway.trainers.parallel.normalization import SharedStatistics
from rungway.trainers.parallel.piece import as_leaves, changeable, tensors_in
from rungway.trainers.parallel.task import Task
from rungway.trainers.parallel.tensor import Lanes, Splitter
from rungway.trainers.parallel.tiles import Tile

_WINDOWED = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


class Variant(NamedTuple):
    """How one rank's version of the blocks differs from the whole."""

    lanes: int = 1
    grid: tuple[int, int] = (1, 1)
    shares_statistics: bool = False


class Figures(NamedTuple):
    """Of one pass through a block, in seconds and bytes. Each grows in line with the samples."""

    forward: float
    backward: float
    input: float
    output: float
    kept: float  # for the backward pass, beyond what the block before has kept
    working: float  # on top of that, at the worst moment
    lane_bytes: float  # in each of its sums over the lanes


class Traits(NamedTuple):
    """What does not depend on the samples."""

    weights: dict[int, tuple[int, bool]]  # by identity: its bytes, and whether it is trained
    keeps_input: bool
    keeps_output: bool
    lane_sums: int
    statistics_sums: int
    halos: int


class Costs(NamedTuple):
    traits: list[Traits]
    by_samples: dict[int, list[Figures]]

    def figures(self, at: int, samples: int) -> Figures:
        low, high = min(self.by_samples), max(self.by_samples)
        few, many = self.by_samples[low][at], self.by_samples[high][at]
        if low == high:
            return Figures(*(value * samples / high for value in many))
        # No figure falls with the samples, or grows faster than they do; that would be noise.
        slopes = [
            min(max(b - a, 0) / (high - low), b / high) for a, b in zip(few, many, strict=True)
        ]
        return Figures(*(b + s * (samples - high) for b, s in zip(many, slopes, strict=True)))


class _Recorder(Communicator):
    """Stands in for the other ranks."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def all_reduce(self, tensor: Tensor) -> None:
        self.sizes.append(tensor.nbytes)


class Bench:
    """Runs one block at a time, so that a model which does not fit can still be measured."""

    def __init__(self, blocks: Sequence[nn.Module], variant: Variant, task: Task) -> None:
        self._variant, self._task = variant, task
        self._lanes, self._statistics = _Recorder(), _Recorder()
        # Nested, so that the splitter meets a lone model as it would in a piece.
        self._chain = stand_in_for(nn.Sequential(*blocks), torch.device("cpu")).train()
        if variant.lanes > 1:
            Splitter(self._chain, Lanes(0, variant.lanes, self._lanes)).split(self._chain)

    def run(self, inputs: Tensor) -> tuple[list[Traits], list[Figures]]:
        value: Any = inputs
        if self._variant.grid != (1, 1):
            size, grid = inputs.shape[2:], Grid(self._variant.grid, 0, group=self._statistics)
            own = inputs[within(grid.owned(size)[0], tuple(map(range, size)))]
            value = Tile(Patch(own.to(self._task.device), size, grid.owned(size), grid))
        else:
            value = inputs.to(self._task.device)
        traits: list[Traits] = []
        figures = []
        for block in self._chain._modules.values():
            assert block is not None
            try:
                is_kept = bool(traits) and traits[-1].keeps_output
                value, *found = self._measure(block.to(self._task.device), value, is_kept)
            finally:
                block.zero_grad()
                block.cpu()
            traits.append(found[0])
            figures.append(found[1])
        return traits, figures

    def _forward(self, block: nn.Module, given: Any) -> Any:
        shared: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._variant.shares_statistics:
            shared = SharedStatistics(self._statistics, self._statistics, True)
        with self._task.precision(self._task.device), shared:
            return block(given)

    def _measure(self, block: nn.Module, value: Any, is_kept: bool) -> tuple[Any, Any, Any]:
        """`is_kept`: whether the block before holds on to this one's input."""
        self._lanes.sizes, self._statistics.sizes = [], []
        with tracing(self._task.device) as use:
            given = _copy_of(value)
            output = self._forward(block, given)
            inputs, outputs = _storages(given), _storages(output)
            is_view = not inputs.keys().isdisjoint(outputs)
            ends = [(get_gradient_edge(t), t.shape, t.dtype) for t in _differentiable(output)]
            del given, output
            keeps_input, keeps_output = (
                any(r() is not None for r in s.values()) for s in (inputs, outputs)
            )
            use.mark()
            gradients = [torch.ones(s, dtype=d, device=self._task.device) for _, s, d in ends]
            if ends:
                torch.autograd.backward([edge for edge, *_ in ends], gradients)
            del gradients, ends
        lane_sums, statistics_sums = list(self._lanes.sizes), len(self._statistics.sizes)
        forward, backward, output = self._time(block, value)
        traits = Traits(
            {id(w): (w.nbytes, w.requires_grad) for w in block.parameters()},
            keeps_input,
            keeps_output or (is_view and is_kept),
            len(lane_sums),
            statistics_sums,
            sum(map(_has_halo, block.modules())) if isinstance(value, Tile) else 0,
        )
        sizes = [sum(tensor.nbytes for tensor in tensors_in(each)) for each in (value, output)]
        kept = max(use.at_mark - sizes[0] * (keeps_input and is_kept), 0)
        lane_bytes = sum(lane_sums) / (len(lane_sums) or 1)
        figures = Figures(forward, backward, *sizes, kept, use.peak - use.at_mark, lane_bytes)  # type: ignore[call-arg]
        return output, traits, figures

    def _time(self, block: nn.Module, value: Any) -> tuple[float, float, Any]:
        forwards, backwards = [], []
        for _ in range(2):
            block.zero_grad()
            given, began = _copy_of(value), now(self._task.device)
            output = self._forward(block, given)
            forwards.append(now(self._task.device) - began)
            ends = _differentiable(output)
            gradients, began = list(map(torch.ones_like, ends)), now(self._task.device)
            torch.autograd.backward(ends, gradients)
            backwards.append(now(self._task.device) - began)
        return min(forwards), min(backwards), as_leaves(output) if ends else output


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _copy_of(value: Any) -> Any:
    if isinstance(value, Tile):
        return Tile(value.patch._replace(local=value.patch.local.clone()))
    return changeable(value)


def _differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad]


def _storages(value: Any) -> dict[int, "weakref.ref[torch.UntypedStorage]"]:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value))
    return {storage.data_ptr(): weakref.ref(storage) for storage in storages}


def _has_halo(layer: nn.Module) -> bool:
    return isinstance(layer, _WINDOWED) and layer.kernel_size not in (1, (1, 1), layer.stride)


class Updates(NamedTuple):
    """The optimizer's costs. Its memory is in multiples of the weights'."""

    seconds_a_byte: float
    seconds_a_weight: float
    state: float
    working: float  # of one weight, or on a GPU of all, which it takes at once


def measure_updates(task: Task, largest: nn.Parameter) -> Updates:
    def step_over(count: int, length: int) -> tuple[float, float, float]:
        weights = [
            nn.Parameter(torch.ones(length, dtype=largest.dtype, device=task.device))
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
        state = sum(tensor.nbytes for tensor in tensors_in(optimizer.state[weights[0]]))
        at_once = count if task.device.type == "cuda" else 1
        return seconds / count, state / weights[0].nbytes, use.peak / weights[0].nbytes / at_once

    length = min(max(largest.numel(), 2**12), 2**20)
    (bare, *_), (loaded, state, working) = step_over(8, 1), step_over(4, length)
    return Updates(max(loaded - bare, 0) / (length * largest.element_size()), bare, state, working)
