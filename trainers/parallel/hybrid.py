"""The hybrid-parallel trainer, which trains and validates a split model batch by batch."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.parallel.assembly import LocalModel
from rungway.trainers.parallel.blocks import ActivationSpec
from rungway.trainers.parallel.chunk import SavedActivations, Stash
from rungway.trainers.parallel.devices import Pair, to_channels_last, upload
from rungway.trainers.parallel.distributed import (
    all_reduce,
    gather_to_rank_zero,
    own_rank,
    run_on_rank_zero,
    world_group,
)
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.pipeline import MicroBatch
from rungway.trainers.parallel.planning import ChunkPlan, check_loss, make_plan
from rungway.trainers.parallel.schedule import Action
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.parallel.task import IGNORED, Epoch, Task, Totals

_LOSS_SAMPLES = 64
_LOSS_VALUES = 2**24


def uncompiled(model: nn.Module) -> nn.Module:
    """Remove torch.compile's wrapper, whose parameter names match no checkpoint."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise LayoutError("a lazy layer cannot be laid out; run the model once as you build it")
    return getattr(model, "_orig_mod", model)


def _some_targets(epoch: Epoch, output: ActivationSpec) -> Tensor:
    """Sample targets from all over the data, which may be sorted by class."""
    count = min(_LOSS_SAMPLES, max(2, _LOSS_VALUES // math.prod(output.shape)))
    indices = torch.cat(list(epoch.batches))
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return torch.cat([epoch.load(index[None])[1] for index in indices[order[:count]]])


def plan_for(model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> list[ChunkPlan]:
    """Plan the model's chunks, or raise `LayoutError` if the layout cannot train it exactly."""
    if task.scales_loss and layout.schedule == "pipedream":
        raise LayoutError("under pipedream, stages update apart and cannot share float16's scale")
    indices = epoch.batches[0]
    share = -(-len(indices) // (layout.microbatches * layout.data))
    inputs, _ = epoch.load(torch.cat([indices, indices])[: max(share, 2)])
    with randomness.seeded(0):
        plans = make_plan(uncompiled(model), layout, inputs, task.precision, task.device)
        if layout.splits_the_loss:
            require_a_mean(task, epoch, plans[-1].output)
    return [
        dataclasses.replace(plan, is_compiled=task.compile and _can_compile(layout, chunk, plan))
        for chunk, plan in enumerate(plans)
    ]


def _can_compile(layout: Layout, chunk: int, plan: ChunkPlan) -> bool:
    """Whether a chunk runs as one plain call, with no message or swapped weight inside it."""
    has_copies = layout.data * layout.stage_of(chunk).ranks > 1 or layout.bidirectional
    exchanges = plan.is_tiled or layout.tensor > 1 or (plan.normalizes and has_copies)
    return not (exchanges or layout.recompute or layout.schedule == "pipedream")


def require_a_mean(task: Task, epoch: Epoch, output: ActivationSpec) -> None:
    """Raise `LayoutError` if a user's loss is not the mean of its samples' losses."""
    if not task.loss.is_built_in:
        check_loss(task.loss, output, upload(_some_targets(epoch, output), task.device))


def _agreed_plan(model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> list[ChunkPlan]:
    """Plan on rank 0 and broadcast the result, since timings differ between ranks."""
    with torch.no_grad():
        sizes = gather_to_rank_zero(sum(float(weight.abs().sum()) for weight in model.parameters()))

    def plan() -> list[ChunkPlan]:
        if max(sizes) - min(sizes) > 1e-5 * max(sizes):
            raise LayoutError(
                "the ranks built different weights; the model function must draw only from "
                "the global random generators, or seed its own"
            )
        return plan_for(model, layout, task, epoch)

    return run_on_rank_zero(plan)


class HybridTrainer:
    """Trains a model under a layout. A trial tracks its `model` and `optimizer`."""

    def __init__(self, model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> None:
        """Split `model` in place. `epoch` supplies the samples on which the model is inspected."""
        model = uncompiled(model)
        if task.puts_channels_last:
            to_channels_last(model)
        self.plans = _agreed_plan(model, layout, task, epoch)
        eager = [chunk for chunk, plan in enumerate(self.plans) if not plan.is_compiled]
        if task.compile and eager and own_rank() == 0:
            print(
                f"compile: chunks {eager} run uncompiled, because of tiles, `tensor`, `recompute` "
                "or a BatchNorm that spans ranks"
            )
        self.local_model = LocalModel(
            model,
            layout,
            self.plans,
            task.device,
            task.precision,
            task.make_optimizer,
            task.clip_norm,
        )
        self.model, self.optimizer = self.local_model.model, self.local_model.optimizer
        self._layout, self._task, self._whole = layout, task, model
        self._may_ignore = task.loss.may_ignore(epoch.load(epoch.batches[0][:1])[1])

    def close(self) -> None:
        self.local_model.close()

    def _run_for(self, epoch: Epoch, trains: bool) -> "_EpochRun":
        self._whole.train(trains)
        # The model's own `train` may keep parts frozen, so set only the sharded layers here.
        for module in set(self.local_model.blocks.modules()) - set(self._whole.modules()):
            module.training = trains
        return _EpochRun(
            self.local_model, self._layout, self._task, epoch, trains, self._may_ignore
        )

    def train(self, epoch: Epoch) -> Totals:
        run = self._run_for(epoch, trains=True)
        batches = range(len(epoch.batches))
        if self._layout.schedule == "pipedream":
            return run.through([batches])
        return run.through([range(batch, batch + 1) for batch in batches])

    @torch.no_grad()
    def validate(self, epoch: Epoch) -> Totals:
        return self._run_for(epoch, trains=False).through([range(len(epoch.batches))])


class _EpochRun:
    """The pipeline's callbacks for one epoch. Under pipedream, a stage updates in mid-pipeline."""

    def __init__(
        self,
        local_model: LocalModel,
        layout: Layout,
        task: Task,
        epoch: Epoch,
        trains: bool,
        may_ignore: bool,
    ) -> None:
        self._local_model, self._layout, self._task, self._epoch = local_model, layout, task, epoch
        self._trains = trains
        self._is_stale = trains and layout.schedule == "pipedream"
        self._corrects = may_ignore and not self._is_stale
        self._running_stats = local_model.running_stats if trains else {}
        self._counts = layout.coordinate_of(own_rank()).tensor_rank == 0
        self._stepper = (
            Stepper(local_model.updater.optimizer, task, world_group()) if trains else None
        )
        # For each batch: this rank's share of the loss and of the weight, its hits, its labels, and
        # the padding that it could not ignore.
        self._sums = torch.zeros(len(epoch.batches), 5, dtype=torch.float64, device=task.device)
        self._batch_of: list[int] = []
        self._stash: Stash | None = None

    def through(self, passes: Sequence[range]) -> Totals:
        """Run the epoch. The pipeline is flushed after the batches of each pass."""
        pipeline = self._local_model.pipeline
        cut = [[self._microbatches(batch) for batch in batches] for batches in passes]
        wanted = [
            indices
            for batches in cut
            for indices in pipeline.indices_to_load(list(itertools.chain(*batches)), self._trains)
        ]
        # A model is split for lack of memory, so the data set is not kept on the device.
        self._pairs = self._epoch.read(wanted, self._task.device, may_keep=False)
        self._wanted = iter(wanted)
        with contextlib.closing(self._pairs):
            for batches, microbatches in zip(passes, cut, strict=True):
                self._pass_through(batches, microbatches)
        if self._stepper:
            self._stepper.finish()
        return self._totals()

    def _microbatches(self, batch: int) -> list[MicroBatch]:
        parts = self._epoch.batches[batch].tensor_split(self._layout.microbatches)
        return [
            MicroBatch(indices, (*self._epoch.seed, batch, number))
            for number, indices in enumerate(part for part in parts if len(part))
        ]

    def load(self, indices: Tensor) -> Pair:
        if not indices.equal(next(self._wanted)):
            raise RuntimeError("the pipeline asked for other samples than it had listed")
        return next(self._pairs)

    def _pass_through(self, batches: range, cut: Sequence[list[MicroBatch]]) -> None:
        """Run these batches through the pipeline, with no flush between them."""
        microbatches = list(itertools.chain(*cut))
        self._batch_of = [batch for batch, own in zip(batches, cut, strict=True) for _ in own]
        for running_stats in self._running_stats.values():
            running_stats.begin()
        self._local_model.pipeline.run(self, microbatches, self._trains)
        for running_stats in self._running_stats.values():
            running_stats.end()
        if self._trains and not self._is_stale:
            self._update(batches[0])

    def _update(self, batch: int) -> None:
        correction = None
        # The mean is over the targets that are not padding, and no rank knows their number alone.
        if self._corrects:
            correction = 1 / all_reduce(self._sums[batch, 1].clone(), world_group())
        self._epoch.before_update(batch)
        assert self._stepper
        self._local_model.updater.step(self._stepper, correction)
        self._stash = None

    def score(self, microbatch: int, outputs: Tensor, targets: Tensor) -> Tensor:
        batch, loss = self._batch_of[microbatch], self._task.loss
        if not len(targets):
            return outputs.sum()
        share = len(targets) / len(self._epoch.batches[batch])
        value = loss(outputs, targets)
        weight: Tensor | float = share
        if loss.has_labels(targets):
            counted = (targets != IGNORED).sum(dtype=torch.float64)
            weight = share * (counted / targets.numel())
            # The mean over no labels is NaN, though its gradients are 0.
            value = torch.where(counted > 0, value * weight.to(value.dtype), 0)
            if self._trains and not self._corrects:
                self._sums[batch, 4] += targets.numel() - counted
        else:
            value = value * share
        if self._counts:
            self._sums[batch, 0] += value.detach()
            self._sums[batch, 1] += weight
            if not self._trains:
                self._sums[batch, 2:4] += loss.hits(outputs, targets)
        return self._stepper.scaled(value) if self._stepper else value

    def stash(self) -> Stash | None:
        if self._is_stale and self._stash is None:
            weights = (w for w in self._local_model.blocks.parameters() if w.requires_grad)
            self._stash = {weight: weight.detach().clone().requires_grad_() for weight in weights}
        return self._stash

    def forwarded(self, action: Action) -> None:
        if running_stats := self._running_stats.get(action.chunk):
            running_stats.collect(later_microbatches=len(self._batch_of) - 1 - action.microbatch)

    def backward(self, action: Action, saved: SavedActivations, run: Callable[[], None]) -> None:
        batch, reducer = self._batch_of[action.microbatch], self._local_model.updater.reducer
        is_last = self._batch_of[action.microbatch + 1 : action.microbatch + 2] != [batch]
        reducer.closing = action.chunk if is_last else None
        run()
        for weight, stashed in (saved.context.stash or {}).items():
            if stashed.grad is not None:
                weight.grad = (
                    stashed.grad if weight.grad is None else weight.grad.add_(stashed.grad)
                )
                stashed.grad = None
        if is_last:
            reducer.close(action.chunk)
            if self._is_stale:
                self._update(batch)

    def _totals(self) -> Totals:
        sums = all_reduce(self._sums, world_group()).cpu()
        if sums[:, 4].any():  # Finding this out within a batch would wait for the device.
            raise LayoutError(
                "targets of -100 cannot be ignored under pipedream, or as the labels of whole "
                "samples in a split batch; leave those samples out"
            )
        sizes = torch.tensor([len(batch) for batch in self._epoch.batches], dtype=torch.float64)
        loss = (sums[:, 0] / sums[:, 1] * sizes).sum() / sizes.sum()
        return Totals(float(loss), *sums[:, 2:4].sum(0).tolist())
