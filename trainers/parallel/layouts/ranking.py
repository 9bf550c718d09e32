"""Ranks the valid layouts of one model by predicted time. It needs no other process."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel import planning
from rungway.trainers.parallel.blocks import (
    ActivationSpec,
    BlockInspection,
    check_chain,
    inspect_blocks,
    list_blocks,
)
from rungway.trainers.parallel.hybrid import require_a_mean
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
from rungway.trainers.parallel.task import Epoch, Task
from rungway.wire import LayoutRanking, RankedLayout

_T = TypeVar("_T")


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
    ) -> None:
        """Measure the loader and the optimizer. Blocks are later profiled within `room` bytes."""
        self._model, self._task, self._epoch = model, task, epoch
        self._ranks, self._room = ranks, room
        self._outcomes: dict[object, Any] = {}
        self._indices = torch.cat([epoch.batches[0]] * 2)
        self._pair = epoch.load(self._indices[:2])[0]
        began, batch = time.perf_counter(), len(epoch.batches[0])
        epoch.load(epoch.batches[0])
        load_seconds = (time.perf_counter() - began) / batch
        largest = max(model.parameters(), key=torch.numel, default=nn.Parameter(torch.ones(1)))
        optimizer, is_on_gpu = measure_optimizer(task, largest), task.device.type == "cuda"
        self._inputs = PredictionInputs(batch, load_seconds, optimizer, communication, is_on_gpu)

    def _once(self, key: object, work: Callable[[], _T]) -> _T:
        """Call `work` once for each key, and remember its result or its `LayoutError`."""
        if key not in self._outcomes:
            try:
                self._outcomes[key] = work()
            except LayoutError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], LayoutError):
            raise LayoutError(str(outcome))
        return outcome  # type: ignore[no-any-return]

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
    def _finest(self) -> list[nn.Module]:
        """The model's blocks if they reproduce its `forward`, and otherwise the model as one."""
        try:
            blocks = list_blocks(self._model) or [self._model]
            self._inspections(blocks)
        except LayoutError:
            return [self._model]
        return blocks

    @functools.cached_property
    def _normalizes(self) -> bool:
        """Whether the model has a BatchNorm, even a frozen one, which may be unfrozen later."""
        has_one = any(isinstance(module, BatchNorm) for module in self._model.modules())
        return has_one or any(
            inspection.normalizes for inspection in self._inspections(self._finest)
        )

    def _inspections(self, blocks: list[nn.Module]) -> list[BlockInspection]:
        def look() -> list[BlockInspection]:
            if blocks != [self._model]:
                check_chain(self._model, blocks, self._pair, self._task.device)
            return inspect_blocks(
                blocks,
                self._pair,
                self._task.precision,
                timed=False,
                is_tiled=True,
                device=self._task.device,
            )

        return self._once(("inspections", blocks == [self._model]), look)

    def _check(self, layout: Layout, blocks: list[nn.Module]) -> list[ActivationSpec | None]:
        """Validate a layout. Only whether it has micro-batches matters, and not how many."""
        like = dataclasses.replace(
            layout, microbatches=min(layout.microbatches, 2), shard_optimizer=False
        )

        def check() -> list[ActivationSpec | None]:
            inspections = self._inspections(blocks)
            return planning.check_blocks(self._model, blocks, self._pair, inspections, layout)

        activations = self._once(("check", like, len(blocks)), check)
        if layout.splits_the_loss and (output := activations[-1]):
            self._once("loss", lambda: require_a_mean(self._task, self._epoch, output))
        return activations

    def _plans(
        self, layout: Layout, blocks: list[nn.Module], activations: list[ActivationSpec | None]
    ) -> list[planning.ChunkPlan]:
        def plan() -> list[planning.ChunkPlan]:
            inspections = self._inspections(blocks)
            return planning.plan_chunks(
                blocks, inspections, activations, layout, self._task.precision, self._task.device
            )

        return self._once(("plans", layout.stages, layout.cuts, len(blocks)), plan)

    def _predict(self, parallel: ParallelBlock) -> RankedLayout:
        layout = Layout.of(parallel, self._ranks)
        blocks = planning.blocks_for(self._model, layout)
        activations = self._check(layout, blocks)
        if layout.total_chunks > 1:
            parallel = parallel | {"cuts": list(self._cuts(layout, activations))}
            layout = Layout.of(parallel, self._ranks)
        plans = self._plans(layout, blocks, activations)
        # The model runs whole, but its cost is predicted block by block.
        if len(blocks) < len(self._finest):
            plans = [dataclasses.replace(plans[0], blocks=range(len(self._finest)))]
        costs = [self._costs(layout, plan.is_tiled) for plan in plans]
        seconds, memory, computing, talking = predict(layout, plans, costs, self._inputs)
        return RankedLayout(
            parallel=parallel,
            seconds=seconds,
            measured=None,
            memory=round(memory),
            computing=computing / seconds,
            talking=talking / seconds,
        )

    def _cuts(self, layout: Layout, activations: list[ActivationSpec | None]) -> tuple[int, ...]:
        costs = self._costs(layout, is_tiled=False)
        samples = samples_of(layout, self._inputs.batch, is_tiled=False)

        def balance() -> tuple[int, ...]:
            figures = (costs.figures(at, samples) for at in range(len(costs.traits)))
            return planning.balance([f.forward + f.backward for f in figures], activations, layout)

        return self._once(("cuts", id(costs), samples, layout.total_chunks), balance)

    def _costs(self, layout: Layout, is_tiled: bool) -> ModelCosts:
        tiles = layout.stages[0].ranks
        shares_statistics = self._normalizes and layout.data * tiles > 1
        variant = BlockVariant(
            layout.tensor, layout.grid(tiles if is_tiled else 1), shares_statistics
        )
        return self._once(variant, lambda: self._profile(variant))

    def _profile(self, variant: BlockVariant) -> ModelCosts:
        """Profile the blocks on a few samples and on more, as far as the memory allows."""
        profiler, batch = BlockProfiler(self._finest, variant, self._task), self._inputs.batch
        most = max(min(batch, 4), batch // self._ranks, 2)
        activations = (inspection.output for inspection in self._inspections(self._finest))
        need = (
            3
            * max(activation.size for activation in activations if activation)
            / math.prod(variant.grid)
        )
        costs = ModelCosts([], {})
        for wanted in (min(max(2, most // 4), 8), most):
            samples = int(min(wanted, self._room / 2 / need))
            if samples < 2 or samples in costs.by_samples:
                continue
            try:
                traits, figures = profiler.run(self._epoch.load(self._indices[:samples])[0])
            except Exception as error:
                if is_out_of_memory(error):
                    break
                if variant.tensor * math.prod(variant.grid) == 1:
                    raise
                raise LayoutError(f"the model fails when it is split so: {error}") from error
            costs = ModelCosts(traits, costs.by_samples | {samples: figures})
            need = max(f.input + f.kept + f.working for f in figures) / samples
        if not costs.by_samples:
            raise LayoutError("one block on two samples does not fit in a rank's memory")
        return costs
