"""Cuts a model into the chunks of a layout, or explains why the layout cannot train it exactly."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.parallel import cuts, refusals, rehearsal
from rungway.trainers.parallel.batches import (
    Batch,
    can_split,
    first_samples,
    take,
    tensors_of,
)
from rungway.trainers.parallel.inspection import ModelTraces, in_modes
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.lines import definition_of
from rungway.trainers.parallel.plans import ChunkPlan, plan_chunks
from rungway.trainers.parallel.tensor import plan_tensors
from rungway.trainers.parallel.tracing import analysis
from rungway.trainers.parallel.tracing.blocks import listed_chain
from rungway.trainers.parallel.tracing.timing import time_blocks
from rungway.trainers.parallel.tracing.trace import Trace

# Block timings by model and input, so that a resumed trial is cut as it was before.
_timings: dict[str, list[float]] = {}


def runnable(model: nn.Module, trace: Trace) -> nn.Module:
    """Return the module whose `forward` the trace is of."""
    return (listed_chain(model) or model) if trace.is_listed else model


class ModelInspector(ModelTraces):
    """Plans a traced model for any layout."""

    def check(self, layout: Layout) -> Trace:
        """Return the layout's trace, or raise `LayoutError` if no cuts could make it exact."""
        if self._task.scales_loss and layout.schedule == "pipedream":
            raise LayoutError(
                "under pipedream, stages update apart and cannot share float16's scale"
            )
        if layout.splits_batches or layout.microbatches > 1:
            take(self._batch, torch.arange(1))  # This refuses a batch that cannot be split.
        trace = self.trace(layout)
        if layout.tensor > 1 and layout.tensor not in trace.tensor_plans:
            trace.tensor_plans[layout.tensor] = self._plan_tensors(trace, layout.tensor)
        refusals.check_model(self.skeleton(trace.is_listed).model, trace, layout)
        if layout.splits_the_loss and self._loss and not self._task.loss.is_built_in:
            self.once("loss", lambda: self.counter(trace, is_strict=True).observe(self._batch))
        return trace

    def _plan_tensors(self, trace: Trace, ranks: int) -> Any:
        def plan(batch: Batch) -> Any:
            skeleton = self.skeleton(trace.is_listed)
            with skeleton.standing_in():
                return plan_tensors(skeleton, trace, ranks, batch, self._loss, self._task.precision)

        return self._if_it_fits(lambda: self._few(self._batch, plan))

    def plan(self, layout: Layout, is_final: bool = True) -> list[ChunkPlan]:
        """Plan the layout's chunks. Unless it `is_final`, one rehearsal stands for all cuts."""
        trace = self.check(layout)
        if layout.cuts and layout.cuts[-1] >= len(trace.calls):
            raise LayoutError(
                f"parallel.cuts must lie below {len(trace.calls)}, the model's number of blocks"
            )
        chosen = layout.cuts or ()
        if layout.total_chunks > 1 and not chosen:
            # PipeDream's results depend on its cuts, so those must not depend on a timing.
            is_stale = layout.schedule == "pipedream"
            costs = self._weight_counts(trace) if is_stale else self._seconds(trace, layout)
            chosen = cuts.balance(costs, trace, layout)
        plans = plan_chunks(trace, chosen, layout)
        refusals.check_sharing(self.skeleton(trace.is_listed).model, plans, layout)
        self._rehearse(plans, layout, self._batch, chosen if is_final else len(chosen))
        return [
            dataclasses.replace(plan, is_compiled=self._task.compile and _compiles(layout, n, plan))
            for n, plan in enumerate(plans)
        ]

    def plan_all_modes(self, layout: Layout) -> list[list[ChunkPlan]]:
        """Plan for training, and for evaluation, which may use other weights or prevent a cut."""
        plans = self.plan(layout)
        if len(plans) == 1 or plans[0].trace.is_chain:
            return [plans]
        modes = [False for _ in self.skeleton(plans[0].trace.is_listed).model.modules()]
        try:
            return [plans, self.replan(plans, layout, self._batch, modes, bool(self._loss))]
        except LayoutError as error:
            raise LayoutError(f"in evaluation, {error}") from None

    def replan(
        self,
        plans: Sequence[ChunkPlan],
        layout: Layout,
        batch: Batch,
        modes: Sequence[bool],
        scores: bool,
    ) -> list[ChunkPlan]:
        """Plan the same cuts for another kind of batch, or with these modules in training mode."""
        known = plans[0].trace
        loss = self._task.loss.of_batch if scores else None

        def work() -> list[ChunkPlan]:
            skeleton = self.skeleton(known.is_listed)
            with in_modes(skeleton.model, modes):
                trace = self._few(
                    batch,
                    lambda few: analysis.trace_blocks(
                        skeleton, known.blocks, few, loss, self._task.precision
                    ),
                )
                trace.is_listed, trace.tensor_plans = known.is_listed, known.tensor_plans
                moved = [cuts.same_cut(plan.blocks.start, known, trace) for plan in plans[1:]]
                others = [
                    dataclasses.replace(new, is_tiled=old.is_tiled, is_compiled=old.is_compiled)
                    for new, old in zip(
                        plan_chunks(trace, sorted(moved), layout), plans, strict=True
                    )
                ]
                refusals.check_model(skeleton.model, trace, layout)
                self._rehearse(others, layout, batch, None)
            return others

        return self._if_it_fits(work)

    def _rehearse(self, plans: list[ChunkPlan], layout: Layout, batch: Batch, key: object) -> None:
        trace, precision = plans[0].trace, self._task.precision
        pair = first_samples(batch, 0, 1) if can_split(batch) else batch

        def compare() -> None:
            skeleton = self.skeleton(trace.is_listed)
            self._few(pair, lambda b: rehearsal.compare_with_whole(skeleton, plans, b, precision))

        def try_tiles() -> None:
            rehearsal.try_tiles(self.skeleton(trace.is_listed), plans, layout, pair, precision)

        if len(plans) > 1 and not trace.is_chain:
            self.once(("cuts", trace, key), compare)
        if any(plan.is_tiled for plan in plans):
            self.once(("tiles", layout.stages, *(plan.nodes for plan in plans), trace), try_tiles)

    def _weight_counts(self, trace: Trace) -> list[float]:
        weights = self.skeleton(trace.is_listed).weights
        blocks = (trace.nodes[at].weights & weights.keys() for at in trace.calls)
        return [sum(weights[name].numel() for name in names) for names in blocks]

    def _seconds(self, trace: Trace, layout: Layout) -> list[float]:
        share, batch = -(-self._batch_size // (layout.microbatches * layout.data)), self._batch
        if can_split(batch):
            batch = first_samples(batch, *range(max(share, 2)))
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors_of(batch)]
        names = [trace.nodes[at].name for at in trace.calls]
        key = f"{self._model!r} {names} {shapes} {self._task.device}"

        def measure(batch: Batch) -> list[float]:
            return time_blocks(
                self.skeleton(trace.is_listed), trace, batch, self._task.precision, self._loss
            )

        if key not in _timings:
            _timings[key] = self._if_it_fits(lambda: self._few(batch, measure))
        return _timings[key]

    def explain(self, error: LayoutError, layout: Layout) -> LayoutError:
        """Add to a refusal a layout that would work."""
        where = ""
        if "the loss" in str(error) and (line := definition_of(self._task.loss.function)):
            where = f" The loss is at {line}."
        ranks = layout.ranks
        for parallel in ({name: ranks} for name in ("data", "layer", "tensor") if ranks > 1):
            with contextlib.suppress(LayoutError):
                self.plan_all_modes(Layout.of(parallel, ranks))
                return LayoutError(f"{error}.{where} `parallel: {as_yaml(parallel)}` would work")
        return LayoutError(f"{error}.{where} One rank with no `parallel` would work")


def _compiles(layout: Layout, chunk: int, plan: ChunkPlan) -> bool:
    """Whether a chunk runs with no message or swapped weight inside it."""
    has_copies = layout.data * layout.stage_of(chunk).ranks > 1 or layout.bidirectional
    exchanges = plan.is_tiled or layout.tensor > 1 or (plan.normalizes and has_copies)
    swaps = layout.shard_weights or layout.schedule == "pipedream"
    return not (exchanges or swaps or layout.recompute)
