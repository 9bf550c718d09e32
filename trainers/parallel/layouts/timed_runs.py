"""Times the most promising layouts for a few updates each. All ranks must call these together."""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from rungway.trainers.parallel.distributed import broadcast_from_rank_zero, world_size
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.layouts.candidates import ParallelBlock, family_of
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.timing import now
from rungway.wire import RankedLayout

PASSES = 2  # The finalists are timed more than once, because a machine's speed drifts.
_FINALISTS = 5
_FAMILIES = 3
_WITHIN = 2  # times the best prediction
_CLOSE = 1.4  # times the best measurement
_SHARE_OF_A_TRAINING = 0.1
_ENOUGH_SECONDS = 0.3


def finalists(layouts: Sequence[RankedLayout], updates: int) -> list[tuple[RankedLayout, int]]:
    """Choose the layouts to time, each with its number of updates in one pass.

    None are chosen if a training of `updates` is too short to pay for the timing.
    """
    close = [each for each in layouts if each["seconds"] <= _WITHIN * layouts[0]["seconds"]]
    # Layouts with the same degrees are mispredicted alike, so the best of several families come
    # before the runners-up of any one.
    heads = {family_of(each["parallel"]): each for each in reversed(close)}
    chosen = sorted(heads.values(), key=close.index)[:_FAMILIES]
    chosen += [e for e in close if e not in chosen and "recompute" not in e["parallel"]]
    for count in range(min(len(chosen), _FINALISTS), 1, -1):
        cost = PASSES * sum(each["seconds"] for each in chosen[:count]) / layouts[0]["seconds"]
        if (affordable := int(_SHARE_OF_A_TRAINING * updates / cost) - 1) >= 2:
            enough = max(round(_ENOUGH_SECONDS / layouts[0]["seconds"]), 2)
            return [(each, min(affordable, enough)) for each in chosen[:count]]
    return []


def still_close(tried: list[tuple[RankedLayout, int]]) -> list[tuple[RankedLayout, int]]:
    """Return the layouts that are close enough to the fastest to be worth another pass."""
    seconds = broadcast_from_rank_zero([layout["measured"] or 0 for layout, _ in tried])
    close = [each for each, own in zip(tried, seconds, strict=True) if own <= _CLOSE * min(seconds)]
    return close if len(close) > 1 else []


def seconds_an_update(
    model: nn.Module, parallel: ParallelBlock, task: Task, epoch: Epoch, updates: int
) -> float:
    """Train a copy of the model under a layout, and return the seconds for each update."""
    skeleton = Skeleton(model, torch.device("cpu"))
    skeleton.load(skeleton.weights)
    copy = skeleton.model
    with contextlib.closing(
        HybridTrainer(copy, Layout.of(parallel, world_size()), task, epoch)
    ) as hybrid:
        hybrid.train(dataclasses.replace(epoch, batches=epoch.batches[:1]))
        began = now(task.device)
        hybrid.train(dataclasses.replace(epoch, batches=[epoch.batches[0]] * updates))
        return (now(task.device) - began) / updates
