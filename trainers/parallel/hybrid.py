"""The hybrid-parallel trainer, which trains and validates a split model batch by batch."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel import refusals
from rungway.trainers.parallel.assembly import LocalModel
from rungway.trainers.parallel.batches import Batch, map_tensors, open_dataclasses, structure_of
from rungway.trainers.parallel.counting import IGNORED, Count, LossCounter
from rungway.trainers.parallel.devices import to_channels_last
from rungway.trainers.parallel.distributed import (
    broadcast_from_rank_zero,
    gather_to_rank_zero,
    own_rank,
    run_on_rank_zero,
)
from rungway.trainers.parallel.epoch_run import HITS, LOSS, WEIGHT, Collector, EpochRun
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.modes import evaluating, set_mode
from rungway.trainers.parallel.pipeline import OwnSamples, Pipeline
from rungway.trainers.parallel.planning import ModelInspector
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.predictions import Predictions
from rungway.trainers.parallel.probing import Probed
from rungway.trainers.parallel.task import Epoch, Task, Totals
from rungway.trainers.parallel.tracing.interception import caching_configs, without_caches
from rungway.trainers.parallel.tracing.skeleton import is_absent

_PLANS_KEPT = 64


def uncompiled(model: nn.Module) -> nn.Module:
    """Remove torch.compile's wrapper, whose parameter names match no checkpoint."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise LayoutError("a lazy layer cannot be laid out; run the model once as you build it")
    return getattr(model, "_orig_mod", model)


def _plan(inspector: ModelInspector, layout: Layout) -> list[list[ChunkPlan]]:
    try:
        return inspector.plan_all_modes(layout)
    except LayoutError as error:
        raise inspector.explain(error, layout) from None


def plan_for(model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> list[ChunkPlan]:
    """Plan the model's chunks, or raise `LayoutError` if the layout cannot train it exactly."""
    return _plan(ModelInspector(uncompiled(model), task, epoch), layout)[0]


@torch.no_grad()
def has_equal_weights(model: nn.Module) -> bool:
    """Return on every rank whether all of them have built the same weights."""
    weights = (weight for weight in model.parameters() if not is_absent(weight))
    sizes = gather_to_rank_zero(
        sum(float(weight.norm(1)) for weight in weights if weight.is_floating_point())
    )
    return not broadcast_from_rank_zero(sizes and max(sizes) - min(sizes) > 1e-5 * max(sizes))


class HybridTrainer:
    """Trains a model under a layout. A trial tracks its `model` and `optimizer`."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        task: Task,
        epoch: Epoch,
        optimizer: torch.optim.Optimizer | None = None,
        scores: bool = True,
    ) -> None:
        """Split `model` in place, and the `optimizer` of its weights if there is one already.

        `epoch` supplies the samples on which the model is inspected. Without `scores`, they lack
        what the loss needs.
        """
        self._whole = model = uncompiled(model)
        self._layout, self._task = layout, task
        if task.puts_channels_last:
            to_channels_last(model)
        if not has_equal_weights(model):
            raise LayoutError(
                "the ranks built different weights; the model function must draw only from "
                "the global random generators, or seed its own"
            )
        if not model.training:
            model.train()
        known = run_on_rank_zero(lambda: self._inspect(epoch, scores))
        self.plans = known[0]
        eager = [chunk for chunk, plan in enumerate(self.plans) if not plan.is_compiled]
        if task.compile and eager and own_rank() == 0:
            print(
                f"compile: chunks {eager} run uncompiled, because of tiles, `tensor`, `recompute`, "
                "`shard_weights` or a BatchNorm that spans ranks"
            )
        self._configs = caching_configs(model)
        optimizer = optimizer or task.make_optimizer(model.parameters())
        self.local_model = local = LocalModel(model, optimizer, layout, known, task)
        self.model, self.optimizer = local.model, local.optimizer
        self._modules = [*local.modules, *local.root.modules()]
        self._weights = list(model.parameters())
        self._trained = self._trainable()
        self._has_seen_several = epoch.samples > 1
        self._pipelines = {self._kind(epoch, scores): local.pipeline}
        self._count, self._corrects = (
            (None, True) if epoch.whole is not None else self._count_of(epoch)
        )

    def _inspect(self, epoch: Epoch, scores: bool) -> list[list[ChunkPlan]]:
        self._inspector = inspector = ModelInspector(self._whole, self._task, epoch, scores)
        known = _plan(inspector, self._layout)
        inspector.release(known[0][0].trace)
        return known

    def _count_of(self, epoch: Epoch) -> tuple[Count | None, bool]:
        """Return what the loss is a mean of, and whether that count varies from batch to batch."""
        batch, loss, count = epoch.sample(), self._task.loss, None
        if loss.is_built_in:
            count = loss.count_for(batch)
        elif not self.plans[0].trace.loss_is_sum:
            counter = self.counter()
            counter.observe(batch)
            count = counter.candidates[0]
        if count is None or count.tensor is None:
            return count, count is None
        varies = batch[1].ndim > 1 or count.class_weights is not None or count.ignored != IGNORED
        return count, varies and self._layout.schedule != "pipedream"

    def counter(self) -> LossCounter:
        """Return a new counter for the loss. All ranks must show it the same batches."""

        def run(batch: Batch) -> Probed:
            return run_on_rank_zero(lambda: self._inspector.probe(self.plans[0].trace, batch))

        return LossCounter(run, is_strict=self._layout.splits_the_loss)

    def close(self) -> None:
        self.local_model.close()

    def _trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self._weights]

    def _kind(self, epoch: Epoch, scores: bool) -> Hashable:
        """Describe all that may change the model's path, and so calls for another trace."""
        modes = tuple(module.training for module in self.local_model.modules)
        if epoch.whole is None:
            return modes, scores
        # A trace of one sample cannot show that the samples are mixed.
        is_blind = epoch.samples == 1 and not self._has_seen_several
        return structure_of(epoch.whole, self._layout.total_chunks > 1), modes, scores, is_blind

    def _pipeline(self, epoch: Epoch, scores: bool, needs_a_trace: bool = False) -> Pipeline:
        self._has_seen_several |= epoch.samples > 1
        if self._layout.total_chunks == 1 and not needs_a_trace:
            return self.local_model.pipeline
        if (kind := self._kind(epoch, scores)) not in self._pipelines:
            if len(self._pipelines) > _PLANS_KEPT:
                self._pipelines.clear()
            modes = [module.training for module in self.local_model.modules]
            plans = run_on_rank_zero(
                lambda: self._inspector.replan(
                    self.plans, self._layout, epoch.sample(), modes, scores
                )
            )
            self._pipelines[kind] = self.local_model.pipeline_for(plans)
        return self._pipelines[kind]

    def _run(
        self, epoch: Epoch, trains: bool, pipeline: Pipeline, collect: Collector | None = None
    ) -> Tensor:
        if trains and self._trainable() != self._trained:
            raise LayoutError(
                "a weight's requires_grad has changed since the model was split. Freeze weights "
                "before the first batch; to unfreeze them later, give their group a rate of 0"
            )
        corrects = self._corrects and epoch.counts is None
        run = EpochRun(
            *(self.local_model, pipeline, self._layout, self._task, epoch, trains),
            *(self._count, corrects, collect),
        )
        with without_caches(self._configs):
            return run.through()

    def _evaluating(self) -> contextlib.AbstractContextManager[None]:
        return evaluating(self._whole, self._modules)

    # A batch at a time

    def step(self, epoch: Epoch) -> Tensor:
        """Train on an epoch of one batch, and return its loss."""
        if not self._whole.training:
            set_mode(self._whole, self._modules, trains=True)
        sums = self._run(epoch, True, self._pipeline(epoch, scores=True, needs_a_trace=True))[0]
        return sums[LOSS] / sums[WEIGHT]

    def score(self, epoch: Epoch) -> Tensor:
        """Return the mean loss of an epoch of one batch, the count if the loss gives one, and the
        numbers of hits and of labels.
        """
        with self._evaluating():
            sums = self._run(epoch, False, self._pipeline(epoch, scores=True))[0]
        mean = torch.stack([sums[LOSS] / sums[WEIGHT], sums[WEIGHT] * epoch.samples])
        return torch.cat([mean, sums[HITS:]])

    def predict(self, epoch: Epoch) -> Predictions:
        """Return on every rank the outputs of all the parts of an epoch of one batch."""
        parts: list[tuple[Tensor, Any]] = []

        def collect(own: OwnSamples, outputs: Any) -> None:
            if own.share and self._layout.coordinate_of(own_rank()).tensor_rank == 0:
                parts.append((own.indices, map_tensors(lambda t: t.to("cpu", copy=True), outputs)))

        with self._evaluating():
            pipeline = self._pipeline(epoch, scores=False, needs_a_trace=True)
            self._run(epoch, False, pipeline, collect)
        # The tiles of a stage all have the same outputs.
        gathered = {int(part[0][0]): part for each in gather_to_rank_zero(parts) for part in each}
        parts = broadcast_from_rank_zero([gathered[n] for n in sorted(gathered)])
        dims = pipeline.plans[0].trace.output_dims
        refusals.check_joining([open_dataclasses(outputs) for _, outputs in parts], dims)
        return Predictions(parts, dims)

    # An epoch at a time

    def train(self, epoch: Epoch) -> Totals:
        set_mode(self._whole, self._modules, trains=True)
        sums = self._run(epoch, True, self._pipeline(epoch, scores=True)).cpu()
        # Finding this out within a batch would wait for the device.
        if not self._corrects and bool(((sums[:, WEIGHT] - 1).abs() > 1e-9).any()):
            raise LayoutError(
                "targets of -100 cannot be ignored under pipedream, or as the labels of whole "
                "samples in a split batch; leave those samples out. Nor can pipedream weigh classes"
            )
        return _totals(sums, epoch)

    def validate(self, epoch: Epoch) -> Totals:
        with self._evaluating():
            return _totals(self._run(epoch, False, self._pipeline(epoch, True)).cpu(), epoch)


def _totals(sums: Tensor, epoch: Epoch) -> Totals:
    sizes = torch.tensor([len(batch) for batch in epoch.batches], dtype=torch.float64)
    loss = (sums[:, LOSS] / sums[:, WEIGHT] * sizes).sum() / sizes.sum()
    return Totals(float(loss), *sums[:, HITS:].sum(0).round().tolist())
