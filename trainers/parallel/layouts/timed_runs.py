"""Times the most promising layouts for a few updates each. All ranks must call these together."""

import contextlib
import dataclasses
import gc
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.distributed import broadcast_from_rank_zero, world_size
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.layouts.candidates import ParallelBlock, family_of
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.tracing.skeleton import Skeleton, is_absent
from rungway.trainers.parallel.tracing.timing import now
from rungway.wire import RankedLayout

_FAMILIES = 5  # in the first pass
_BEST_FAMILIES, _FINALISTS = 2, 8  # in the second
_WITHIN = 2  # times the best prediction
_CLOSE = 1.25  # times the best measurement
_SHARE_OF_A_TRAINING = 0.1
_ASSUMED_SECONDS = 300  # of a training whose length is not known
_FIRST_SECONDS, _FINAL_SECONDS = 0.2, 0.5  # for each layout
_ENOUGH_UPDATES, _TURNS = 30, 5
_SAVES_MEMORY = ("recompute", "shard_optimizer", "shard_weights")

Timer = Callable[[list[RankedLayout], int], list[float]]
"""Takes layouts and a number of updates, and gives the seconds of an update under each."""


def measure(layouts: Sequence[RankedLayout], updates: int | None, timer: Timer) -> None:
    """Fill in `measured` for the likeliest layouts, if a training of `updates` pays for that.

    Layouts with the same degrees are mispredicted alike, and those of one family often lie closer
    together than a prediction can tell. So a first pass picks families, and a second their members.
    """
    best = layouts[0]["seconds"]
    budget = _SHARE_OF_A_TRAINING * (_ASSUMED_SECONDS if updates is None else updates * best) / 2
    close = [each for each in layouts if each["seconds"] <= _WITHIN * best]
    firsts = {family_of(each["parallel"]): each for each in reversed(close)}
    heads = sorted(firsts.values(), key=close.index)[:_FAMILIES]
    heads = _run_a_pass(heads, budget, _FIRST_SECONDS, timer) or heads[:1]
    leader = heads[0]["measured"] or 0
    near = [each for each in heads if (each["measured"] or 0) <= _CLOSE * leader]
    families = [family_of(each["parallel"]) for each in near[:_BEST_FAMILIES]]
    others = [
        each
        for each in close
        if family_of(each["parallel"]) in families
        and each not in heads
        and not _only_adds_work(each, close)
    ]
    finalists = _run_a_pass([*near, *others][:_FINALISTS], budget, _FINAL_SECONDS, timer)
    # The machine's speed drifts, so those that dropped out keep their distance from the leader.
    for each in heads if finalists and leader else ():
        if each not in finalists and each["measured"] and heads[0]["measured"]:
            each["measured"] *= heads[0]["measured"] / leader


def _only_adds_work(layout: RankedLayout, among: Sequence[RankedLayout]) -> bool:
    """Whether it saves memory at some cost, while the same layout fits without doing so."""
    plain = {key: value for key, value in layout["parallel"].items() if key not in _SAVES_MEMORY}
    return plain != layout["parallel"] and any(each["parallel"] == plain for each in among)


def _run_a_pass(
    layouts: list[RankedLayout], budget: float, enough_seconds: float, timer: Timer
) -> list[RankedLayout]:
    """Time as many of these layouts as `budget` seconds allow. Return those, the fastest first."""
    for count in range(len(layouts), 1, -1):
        tried = layouts[:count]
        # One more update warms each layout up.
        if (affordable := int(budget / sum(each["seconds"] for each in tried)) - 1) >= 2:
            enough = min(max(round(enough_seconds / tried[0]["seconds"]), 3), _ENOUGH_UPDATES)
            for layout, seconds in zip(tried, timer(tried, min(affordable, enough)), strict=True):
                layout["measured"] = seconds
            return sorted(tried, key=lambda each: each["measured"] or 0)
    return []


def seconds_an_update(
    model: nn.Module, blocks: Sequence[ParallelBlock], task: Task, epoch: Epoch, updates: int
) -> list[float]:
    """Train a copy of the model under each layout, and return the median seconds of an update.

    The layouts take turns, so that they meet the machine at one speed. One that is refused takes
    for ever.
    """
    gc.collect()  # Earlier copies are held by their own hooks.
    each_turn = max(updates // _TURNS, 1)
    with contextlib.ExitStack() as cleanup:
        copies = {}
        for number, block in enumerate(blocks):
            try:
                copies[number] = copy = _SplitCopy(model, block, task, epoch)
            except LayoutError:
                continue
            cleanup.callback(copy.close)
            copy.train(1)
        seconds: dict[int, list[float]] = {number: [] for number in copies}
        for _ in range(updates // each_turn):
            for number, copy in copies.items():
                began = now(task.device)
                copy.train(each_turn)
                seconds[number].append((now(task.device) - began) / each_turn)
    return broadcast_from_rank_zero(
        [statistics.median(seconds.get(number, [math.inf])) for number in range(len(blocks))]
    )


class _SplitCopy:
    """A copy of a model under a layout. It has memory only for the weights that this rank holds."""

    def __init__(self, model: nn.Module, block: ParallelBlock, task: Task, epoch: Epoch) -> None:
        self._skeleton = skeleton = Skeleton(model, torch.device("cpu"))
        self._trainer = HybridTrainer(skeleton.model, Layout.of(block, world_size()), task, epoch)
        self._epoch = epoch
        held = set(self._trainer.local_model.weights)
        for seed, (name, weight) in enumerate(skeleton.weights.items()):
            if weight in held:
                _fill(weight, skeleton.values.get(name), seed)

    def train(self, updates: int) -> None:
        epoch = self._epoch
        # A loss that holds the model must not leave gradients in it.
        with self._skeleton.standing_in():
            if epoch.whole is None:
                batches = [epoch.batches[0]] * updates
                self._trainer.train(dataclasses.replace(epoch, batches=batches))
                return
            # How the samples are weighed makes no difference to the time.
            weighed = dataclasses.replace(epoch, counts=torch.ones(epoch.samples))
            for _ in range(updates):
                self._trainer.step(weighed)

    def close(self) -> None:
        self._trainer.close()


@torch.no_grad()
def _fill(weight: nn.Parameter, value: Tensor | None, seed: int) -> None:
    """Give a weight the model's own values, or small ones if it is a shard or there are none."""
    if is_absent(weight):
        weight.data = weight.data.contiguous()
    if value is not None and value.shape == weight.shape:
        weight.copy_(value)
    elif weight.is_floating_point():
        weight.uniform_(-0.02, 0.02, generator=torch.Generator(weight.device).manual_seed(seed))
    else:
        weight.zero_()
