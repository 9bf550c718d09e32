"""Ranks the valid layouts of one model by predicted time. It needs no other process."""

import functools
import math
import time

import torch
from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel import cuts
from rungway.trainers.parallel.batches import Batch, arguments, can_split, tensors_of
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.layouts.candidates import ParallelBlock, degrees, variations
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.prediction import PredictionInputs, predict, samples_of
from rungway.trainers.parallel.layouts.profiling import (
    BlockProfiler,
    BlockVariant,
    ModelCosts,
    measure_optimizer,
)
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.optimizer_checks import check_optimizer
from rungway.trainers.parallel.planning import ModelInspector
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.tracing.trace import Trace
from rungway.wire import LayoutRanking, RankedLayout

_LONGER = 2


def growth_of(epoch: Epoch, batch: Batch) -> int:
    """Return how many times as long as this batch's the sequences of later ones are taken to be.

    A user's loader pads each batch to a length of its own.
    """
    is_the_users = epoch.whole is not None or bool(arguments(batch)[1])
    inputs = tensors_of(arguments(batch))
    has_sequences = any(t.ndim == (3 if t.is_floating_point() else 2) for t in inputs)
    return _LONGER if is_the_users and has_sequences else 1


class Ranker:
    """Validates and predicts every candidate layout, sharing measurements among them."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        epoch: Epoch,
        ranks: int,
        communication: CommunicationCost,
        room: float,
        inspector: ModelInspector | None = None,
        scores: bool = True,
    ) -> None:
        """Measure the loader and the optimizer. Blocks are later profiled within `room` bytes.

        Without `scores`, the batch lacks what the loss needs.
        """
        self._model, self._task, self._epoch = model, task, epoch
        self._ranks, self._room = ranks, room
        self._inspector = inspector or ModelInspector(model, task, epoch, scores)
        self._scores = scores
        self._indices = torch.cat([epoch.batches[0]] * 2)
        began, batch = time.perf_counter(), len(epoch.batches[0])
        self._first = epoch.load(epoch.batches[0])
        load_seconds = (time.perf_counter() - began) / batch
        largest = max(model.parameters(), key=torch.numel, default=nn.Parameter(torch.ones(1)))
        optimizer, is_on_gpu = measure_optimizer(task, largest), task.device.type == "cuda"
        self._inputs = PredictionInputs(
            batch, load_seconds, optimizer, communication, is_on_gpu, growth_of(epoch, self._first)
        )

    def rank(self) -> LayoutRanking:
        """Return the valid layouts, the fastest first, and why the others were refused."""
        layouts: list[RankedLayout] = []
        refusals: dict[str, str] = {}
        if self._normalizes:
            refusals["they would change what BatchNorm computes"] = "microbatches"
        for family in degrees(self._ranks):
            for parallel in variations(family, self._inputs.batch, not self._normalizes):
                try:
                    layouts.append(self._predict(parallel))
                except LayoutError as error:
                    refusals.setdefault(str(error), as_yaml(parallel))
        layouts.sort(key=lambda each: each["seconds"])
        return LayoutRanking(
            ranks=self._ranks,
            valid=len(layouts),
            layouts=layouts,
            refusals=[{"what": what, "why": why} for why, what in refusals.items()],
        )

    @functools.cached_property
    def _normalizes(self) -> bool:
        """Whether the model has a BatchNorm, even a frozen one, which may be unfrozen later."""
        has_one = any(isinstance(module, BatchNorm) for module in self._model.modules())
        nodes = self._inspector.trace(Layout.of({}, 1)).nodes
        return has_one or any(node.normalizes for node in nodes)

    def _predict(self, parallel: ParallelBlock) -> RankedLayout:
        layout = Layout.of(parallel, self._ranks)
        self._check_optimizer(layout)
        trace = self._inspector.check(layout)
        if layout.total_chunks > 1:
            parallel = parallel | {"cuts": list(self._cuts(layout, trace))}
            layout = Layout.of(parallel, self._ranks)
        plans = self._inspector.plan(layout, is_final=False)
        costs = [self._costs(layout, trace, plan.is_tiled) for plan in plans]
        seconds, memory, computing, talking = predict(layout, plans, costs, self._inputs)
        return RankedLayout(
            parallel=parallel,
            seconds=seconds,
            measured=None,
            memory=round(memory),
            computing=computing / seconds,
            talking=talking / seconds,
        )

    def _check_optimizer(self, layout: Layout) -> None:
        def check() -> None:
            device = self._task.device
            weights = [nn.Parameter(torch.ones(4, 4, device=device)) for _ in range(2)]
            check_optimizer(self._task.make_optimizer(weights), layout, device)

        cuts_weights = layout.tensor > 1, layout.shard_weights
        divides_weights = len(layout.stages) > 1, layout.shard_optimizer
        self._inspector.once(("optimizer", cuts_weights, divides_weights), check)

    def _cuts(self, layout: Layout, trace: Trace) -> tuple[int, ...]:
        costs = self._costs(layout, trace, is_tiled=False)
        samples = samples_of(layout, self._inputs.batch, is_tiled=False)

        def balance() -> tuple[int, ...]:
            figures = (costs.figures(at, samples) for at in range(len(costs.traits)))
            return cuts.balance(
                [f.forward + f.backward + f.forward_after + f.backward_after for f in figures],
                trace,
                layout,
            )

        key = ("balance", id(costs), samples, layout.total_chunks, layout.regroups)
        return self._inspector.once(key, balance)

    def _costs(self, layout: Layout, trace: Trace, is_tiled: bool) -> ModelCosts:
        tiles = layout.stages[0].ranks
        shares_statistics = self._normalizes and layout.data * tiles > 1
        variant = BlockVariant(
            layout.tensor, layout.grid(tiles if is_tiled else 1), shares_statistics
        )
        return self._inspector.once((variant, trace), lambda: self._profile(variant, trace))

    def _profile(self, variant: BlockVariant, trace: Trace) -> ModelCosts:
        """Profile the blocks on a few samples and on more, as far as the memory allows."""
        skeleton, batch = self._inspector.skeleton(trace.is_listed), self._inputs.batch
        profiler = BlockProfiler(skeleton, trace, variant, self._task)
        most = max(min(batch, 4), batch // self._ranks, 2)
        largest = max((activation.size for activation in trace.activations), default=1)
        need = 3 * largest * self._inspector.scale(trace) / math.prod(variant.grid)
        costs, is_divisible = ModelCosts([], {}), can_split(self._first)
        for wanted in (min(max(2, most // 4), 8), most):
            samples = int(min(wanted, self._room / 2 / need))
            samples = samples if is_divisible else batch
            if (is_divisible and samples < 2) or samples in costs.by_samples:
                continue
            some = self._epoch.load(self._indices[:samples]) if is_divisible else self._first
            try:
                traits, figures = profiler.run(some, self._scores)
            except Exception as error:
                if is_out_of_memory(error):
                    break
                if variant.tensor * math.prod(variant.grid) == 1:
                    raise
                raise LayoutError(f"the model fails when it is split so: {error}") from error
            costs = ModelCosts(traits, costs.by_samples | {samples: figures})
            need = max(f.input + f.kept + f.working + f.working_after for f in figures) / samples
        if not costs.by_samples:
            raise LayoutError("one block on two samples does not fit in a rank's memory")
        return costs
