"""One epoch of a split model: its micro-batches, their losses, and the updates between them."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rungway.trainers.parallel.assembly import LocalModel
from rungway.trainers.parallel.batches import Batch, shapes_of, tensors_of
from rungway.trainers.parallel.chunk import SavedActivations, Stash
from rungway.trainers.parallel.collectives.communicator import Wait
from rungway.trainers.parallel.counting import Count
from rungway.trainers.parallel.devices import upload
from rungway.trainers.parallel.distributed import all_reduce, own_rank, world_group
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.pipeline import MicroBatch, OwnSamples, Pipeline
from rungway.trainers.parallel.schedule import Action
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.parallel.task import Epoch, Task

LOSS, WEIGHT, HITS, LABELS = range(4)
"""The columns of an epoch's sums, which have a row for each batch."""
Collector = Callable[[OwnSamples, Any], None]


class EpochRun:
    """The pipeline's callbacks for one epoch. Under pipedream, a stage updates in mid-pipeline.

    Each part's loss is weighted by its count, over the count expected of the whole batch. If that
    is not known beforehand, the gradients are corrected once the ranks have added up the weights.
    """

    def __init__(
        self,
        local_model: LocalModel,
        pipeline: Pipeline,
        layout: Layout,
        task: Task,
        epoch: Epoch,
        trains: bool,
        count: Count | None,
        corrects: bool,
        collect: Collector | None = None,
    ) -> None:
        """`count` weighs an epoch that has no `counts`. `collect` takes the place of the loss."""
        self._local_model, self._pipeline, self._layout = local_model, pipeline, layout
        self._task, self._epoch, self._trains = task, epoch, trains
        self._count, self._corrects, self._collect = count, corrects, collect
        self._is_stale = trains and layout.schedule == "pipedream"
        self._running_stats = local_model.running_stats if trains else {}
        self._reports = layout.coordinate_of(own_rank()).tensor_rank == 0
        self._stepper = (
            Stepper(local_model.optimizer.local, task, world_group()) if trains else None
        )
        self._sums = torch.zeros(len(epoch.batches), 4, dtype=torch.float64, device=task.device)
        self._class_weights = None
        if count and count.class_weights:
            on_host = torch.tensor(count.class_weights, dtype=torch.float64)
            self._class_weights = upload(on_host, task.device)
        self._batch_of: list[int] = []
        self._stash: Stash | None = None
        self._summing: Wait | None = None

    def through(self) -> Tensor:
        """Run the epoch, and return its sums over all ranks, without waiting for the device."""
        every = range(len(self._epoch.batches))
        # The pipeline is flushed after the batches of each pass.
        passes = (
            [every] if self._is_stale or not self._trains else [every[n : n + 1] for n in every]
        )
        cut = [[self._microbatches(batch) for batch in batches] for batches in passes]
        wanted = [
            indices
            for batches in cut
            for indices in self._pipeline.indices_to_load(
                list(itertools.chain(*batches)), self._trains
            )
        ]
        # A model is split for lack of memory, so the data set is not kept on the device.
        self._loaded = self._epoch.read(wanted, self._task.device, may_keep=False)
        self._wanted = iter(wanted)
        with contextlib.closing(self._loaded), contextlib.ExitStack() as stack:
            if sharded := self._local_model.sharded:
                stack.callback(sharded.rest)
            for batches, microbatches in zip(passes, cut, strict=True):
                self._pass_through(batches, microbatches)
        if self._stepper:
            self._stepper.finish()
        if self._summing is None:
            return all_reduce(self._sums, world_group())
        self._summing()
        return self._sums

    def _microbatches(self, batch: int) -> list[MicroBatch]:
        parts = self._epoch.batches[batch].tensor_split(self._layout.microbatches)
        return [
            MicroBatch(indices, (*self._epoch.seed, batch, number))
            for number, indices in enumerate(part for part in parts if len(part))
        ]

    def load(self, indices: Tensor) -> Batch:
        if not indices.equal(next(self._wanted)):
            raise RuntimeError("the pipeline asked for other samples than it had listed")
        return next(self._loaded)

    def _pass_through(self, batches: range, cut: Sequence[list[MicroBatch]]) -> None:
        """Run these batches through the pipeline, with no flush between them."""
        microbatches, whole = list(itertools.chain(*cut)), self._epoch.whole
        self._batch_of = [batch for batch, own in zip(batches, cut, strict=True) for _ in own]
        for running_stats in self._running_stats.values():
            running_stats.begin()
        shape = None if whole is None or self._layout.total_chunks == 1 else shapes_of(whole)
        self._pipeline.run(self, microbatches, self._trains, shape)
        for running_stats in self._running_stats.values():
            running_stats.end()
        if self._trains and not self._is_stale:
            self._update(batches[0])

    def _update(self, batch: int) -> None:
        correction = None
        if self._corrects:
            weight = all_reduce(self._sums[batch, WEIGHT].clone(), world_group())
            correction = torch.where(weight > 0, 1 / weight, 0)
        # After the last batch the sums are complete, and can travel while the weights are updated.
        if batch == len(self._sums) - 1 and not self._is_stale and (world := world_group()):
            self._summing = world.start("all_reduce", self._sums)
        self._epoch.before_update(batch)
        assert self._stepper
        if sharded := self._local_model.sharded:
            sharded.finish()
        self._local_model.updater.step(self._stepper, correction)
        self._stash = None

    def score(self, microbatch: int, own: OwnSamples, outputs: Any, batch: Batch) -> Tensor | None:
        if self._collect:
            self._collect(own, outputs)
            return None
        number, loss = self._batch_of[microbatch], self._task.loss
        value, weight = self._weighted(loss.of_batch(outputs, batch), own, number, batch)
        if not isinstance(weight, Tensor) and not weight:
            # The mean over no terms is NaN, but this rank must still join the backward pass.
            for tensor in (tensor for tensor in tensors_of(outputs) if tensor.requires_grad):
                tensor.register_hook(torch.zeros_like)  # type: ignore[no-untyped-call]
            return value
        if self._reports:
            self._sums[number, LOSS] += value.detach()
            self._sums[number, WEIGHT] += weight
            if not self._trains and (hits := loss.hits_in(outputs, batch)) is not None:
                self._sums[number, HITS:].add_(hits, alpha=own.share)
        return self._stepper.scaled(value) if self._stepper else value

    def _weighted(
        self, loss: Any, own: OwnSamples, number: int, batch: Batch
    ) -> tuple[Tensor, Tensor | float]:
        """Return this part's term of the batch's loss, and its weight."""
        counts, share = self._epoch.counts, own.share / len(self._epoch.batches[number])
        if isinstance(loss, tuple | list):
            total, count = loss
            count = count.detach().double() if isinstance(count, Tensor) else count
            return total.reshape(()) * share, count * share if share else 0
        loss = loss.reshape(())
        if counts is not None:
            weight = own.share * float(counts[own.indices].sum()) / (float(counts.sum()) or 1)
            return loss * weight, weight
        assert self._count
        if self._count.tensor is None or not share:
            return loss * (share * len(own.indices)), share * len(own.indices)
        counted = self._count.by_sample(batch, self._class_weights).sum()
        weights = counted * (share / tensors_of(batch)[self._count.tensor][0].numel())
        # The mean over no labels is NaN, though its gradients are 0.
        return torch.where(counted > 0, loss * weights.to(loss.dtype), 0), weights

    def stash(self) -> Stash | None:
        if self._is_stale and self._stash is None:
            weights = (weight for weight in self._local_model.weights if weight.requires_grad)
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
