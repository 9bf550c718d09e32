"""Runs a weightless copy of a model on a few samples, to trace it and to probe its loss."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel import cuts
from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.parallel.batches import (
    Batch,
    arguments,
    cropped,
    first_samples,
    image_of,
    tensors_of,
)
from rungway.trainers.parallel.counting import LossCounter
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.probing import Probed, probe
from rungway.trainers.parallel.task import Epoch, Task, full_precision
from rungway.trainers.parallel.tracing import analysis
from rungway.trainers.parallel.tracing.blocks import is_chain, listed_chain
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import Trace

_T = TypeVar("_T")
_FAILURES = (RuntimeError, TypeError, ValueError, AssertionError, LookupError, AttributeError)


class ModelTraces:
    """Traces a model in one process, once for each choice of blocks. The model is left as it is."""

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

    # The loss

    def probe(self, trace: Trace, batch: Batch) -> Probed:
        """Compute the loss of a few samples, with the blocks in evaluation mode."""

        def run(few: Batch) -> Probed:
            skeleton = self.skeleton(trace.is_listed)
            model = skeleton.model
            with in_modes(model, [module.training for module in model.modules()]):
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


@contextlib.contextmanager
def in_modes(model: nn.Module, modes: Sequence[bool]) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    for (module, _), mode in zip(before, modes, strict=True):
        module.training = mode
    try:
        yield
    finally:
        for module, mode in before:
            module.training = mode
