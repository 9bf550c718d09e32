"""Cuts a model into the chunks of a layout, or explains why the layout cannot train it exactly."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel import cuts, refusals, rehearsal
from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.parallel.batches import (
    Batch,
    arguments,
    can_split,
    cropped,
    first_samples,
    image_of,
    take,
    tensors_of,
)
from rungway.trainers.parallel.counting import LossCounter
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.lines import definition_of
from rungway.trainers.parallel.plans import ChunkPlan, plan_chunks
from rungway.trainers.parallel.probing import Probed, probe
from rungway.trainers.parallel.task import Epoch, Task, full_precision
from rungway.trainers.parallel.tensor import plan_tensors
from rungway.trainers.parallel.tracing import analysis
from rungway.trainers.parallel.tracing.blocks import is_chain, listed_chain
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.timing import time_blocks
from rungway.trainers.parallel.tracing.trace import Trace

_T = TypeVar("_T")
_FAILURES = (RuntimeError, TypeError, ValueError, AssertionError, LookupError, AttributeError)

# Block timings by model and input, so that a resumed trial is cut as it was before.
_timings: dict[str, list[float]] = {}


def runnable(model: nn.Module, trace: Trace) -> nn.Module:
    """Return the module whose `forward` the trace is of."""
    return (listed_chain(model) or model) if trace.is_listed else model


class ModelInspector:
    """Traces a model in one process, and plans it for any layout. The model is left as it is."""

    def __init__(self, model: nn.Module, task: Task, epoch: Epoch, scores: bool = True) -> None:
        """`epoch` supplies the samples. Without `scores`, they lack what the loss needs."""
        self._model, self._task, self._batch = model, task, epoch.sample()
        self._batch_size = len(epoch.batches[0])
        self._loss = task.loss.of_batch if scores else None
        self._device = task.device
        self._skeletons: dict[bool, Skeleton] = {}
        self._outcomes: dict[object, Any] = {}

    def once(self, key: object, work: Callable[[], _T]) -> _T:
        """Call `work` once for each key, and remember its result or its `LayoutError`."""
        if key not in self._outcomes:
            try:
                self._outcomes[key] = self._if_it_fits(work)
            except LayoutError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], LayoutError):
            raise LayoutError(str(outcome))
        return outcome  # type: ignore[no-any-return]

    def _if_it_fits(self, work: Callable[[], _T]) -> _T:
        """Call `work`, and again on the host if the device runs out of memory.

        Some kernels exist only for the device, but a block that is yet to be split may not fit.
        """
        with randomness.seeded(0):
            try:
                return work()
            except Exception as error:
                if self._device.type == "cpu" or not is_out_of_memory(error):
                    raise
            self._device = torch.device("cpu")
            self._skeletons = {
                key: each.copy(self._device) for key, each in self._skeletons.items()
            }
            return work()

    def skeleton(self, is_listed: bool) -> Skeleton:
        if is_listed not in self._skeletons:
            root = (listed_chain(self._model) if is_listed else None) or self._model
            originals = {id(weight) for weight in self._model.parameters()}
            skeleton = self._skeletons[is_listed] = Skeleton(root, self._device, None, originals)
            if not (self._model.training and root.training):
                skeleton.model.train()
        return self._skeletons[is_listed]

    def release(self, trace: Trace) -> None:
        """Let go of the model's weights, before it is split. Later traces get random ones."""
        skeleton = self.skeleton(trace.is_listed)
        skeleton.values, self._skeletons = {}, {trace.is_listed: skeleton}

    # Tracing

    def _few(self, batch: Batch, work: Callable[[Batch], _T]) -> _T:
        """Call `work` on a corner of huge images, unless the model needs all of them."""
        if (corner := cropped(batch)) is not batch:
            with contextlib.suppress(*_FAILURES):
                return work(corner)
        return work(batch)

    def _trace_listed(self) -> Trace | None:
        if arguments(self._batch)[1] or (chain := listed_chain(self._model)) is None:
            return None
        if chain is not self._model and not self._few(self._batch, self._is_the_chain):
            return None
        skeleton = self.skeleton(chain is not self._model)
        blocks = [name for name, _ in skeleton.model.named_children()]
        trace = self._few(
            self._batch,
            lambda b: analysis.trace_blocks(skeleton, blocks, b, self._loss, self._task.precision),
        )
        trace.is_listed = chain is not self._model
        return trace

    def _is_the_chain(self, batch: Batch) -> bool:
        """Whether the listed blocks give what `forward` gives. They may be only its trunk."""

        def outputs(is_listed: bool) -> list[torch.Tensor]:
            pair, skeleton = first_samples(batch, 0, 1), self.skeleton(is_listed)
            return tensors_of(analysis.run_traced(skeleton, [], pair, None, full_precision)[1])

        whole = outputs(is_listed=False)
        try:
            chained = outputs(is_listed=True)
        except _FAILURES as error:
            if is_out_of_memory(error):
                raise
            return False
        return len(whole) == len(chained) and not any(map(analysis.differ, whole, chained))

    def _trace_found(self, finest: bool) -> Trace:
        skeleton, precision = self.skeleton(is_listed=False), self._task.precision
        return self._few(
            self._batch, lambda b: analysis.trace_model(skeleton, finest, b, self._loss, precision)
        )

    def trace(self, layout: Layout) -> Trace:
        """Return the trace with the largest blocks that allow the layout's cuts."""

        def traces() -> Iterator[Trace]:
            needs_blocks = layout.total_chunks > 1 or layout.recompute or is_chain(self._model)
            if needs_blocks and (listed := self.once("listed", self._trace_listed)):
                yield listed
            for finest in (False, True):
                yield self.once(("found", finest), functools.partial(self._trace_found, finest))

        found: list[tuple[bool, LayoutError]] = []
        for trace in traces():
            try:
                cuts.require_enough(trace, layout)
                return trace
            except LayoutError as error:
                found.append((bool(trace.obstacles), error))
        raise max(found, key=lambda refusal: refusal[0])[1]

    def scale(self, trace: Trace) -> float:
        """Return how many times larger the batch's images are than the corner that was traced."""
        if (image := image_of(self._batch)) is None:
            return 1
        return math.prod(image.shape[2:]) / math.prod(trace.activations[0].shape[2:])

    # Planning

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
            chosen = cuts.balance(self._seconds(trace, layout), trace, layout)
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
            with _in_modes(skeleton.model, modes):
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

    # The loss

    def probe(self, trace: Trace, batch: Batch) -> Probed:
        """Compute the loss of a few samples, with the blocks in evaluation mode."""

        def run(few: Batch) -> Probed:
            skeleton = self.skeleton(trace.is_listed)
            model = skeleton.model
            with _in_modes(model, [module.training for module in model.modules()]):
                for name in trace.blocks:
                    model.get_submodule(name).eval()
                return probe(lambda: compute(skeleton, few))

        def compute(skeleton: Skeleton, few: Batch) -> Any:
            loss = self._task.loss.exactly
            return analysis.run_traced(skeleton, [], few, loss, full_precision, seed=None)[1]

        # TF32 rounds differently for each size of batch.
        with cuda_flags(False, None) if self._device.type == "cuda" else contextlib.nullcontext():
            return self._if_it_fits(lambda: run(batch))

    def counter(self, trace: Trace, is_strict: bool) -> LossCounter:
        return LossCounter(functools.partial(self.probe, trace), is_strict)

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


@contextlib.contextmanager
def _in_modes(model: nn.Module, modes: Sequence[bool]) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    for (module, _), mode in zip(before, modes, strict=True):
        module.training = mode
    try:
        yield
    finally:
        for module, mode in before:
            module.training = mode


def _compiles(layout: Layout, chunk: int, plan: ChunkPlan) -> bool:
    """Whether a chunk runs with no message or swapped weight inside it."""
    has_copies = layout.data * layout.stage_of(chunk).ranks > 1 or layout.bidirectional
    exchanges = plan.is_tiled or layout.tensor > 1 or (plan.normalizes and has_copies)
    swaps = layout.shard_weights or layout.schedule == "pipedream"
    return not (exchanges or swaps or layout.recompute)
