"""Predicts every valid layout of one model. It needs only this process."""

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
from rungway.trainers.parallel.blocks import Finding, Flow, check_chain, list_blocks, survey
from rungway.trainers.parallel.hybrid import require_a_mean
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.layouts.candidates import Block, degrees, variations
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.prediction import Setting, predict, samples_of
from rungway.trainers.parallel.layouts.profiling import Bench, Costs, Variant, measure_updates
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.task import Epoch, Task
from rungway.wire import LayoutRanking, RankedLayout

_T = TypeVar("_T")


class Ranker:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        epoch: Epoch,
        ranks: int,
        tariff: CommunicationCost,
        room: float,
    ) -> None:
        """`room` is the memory in which the blocks must be measured."""
        self._model, self._task, self._epoch = model, task, epoch
        self._ranks, self._room = ranks, room
        self._outcomes: dict[object, Any] = {}
        self._indices = torch.cat([epoch.batches[0]] * 2)
        self._pair = epoch.load(self._indices[:2])[0]
        began, batch = time.perf_counter(), len(epoch.batches[0])
        epoch.load(epoch.batches[0])
        load_seconds = (time.perf_counter() - began) / batch
        largest = max(model.parameters(), key=torch.numel, default=nn.Parameter(torch.ones(1)))
        updates, is_on_gpu = measure_updates(task, largest), task.device.type == "cuda"
        self._setting = Setting(batch, load_seconds, updates, tariff, is_on_gpu)

    def _once(self, key: object, work: Callable[[], _T]) -> _T:
        """Many layouts ask the same question, and a refusal is an answer too."""
        if key not in self._outcomes:
            try:
                self._outcomes[key] = work()
            except LayoutError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], LayoutError):
            raise LayoutError(str(outcome))
        return outcome  # type: ignore[no-any-return]

    def rank(self) -> LayoutRanking:
        """The quickest first."""
        layouts: list[RankedLayout] = []
        refusals: dict[str, str] = {}
        if self._normalizes:
            refusals["they would change what BatchNorm computes"] = "microbatches"
        for family in degrees(self._ranks):
            for block in variations(family, self._setting.batch, not self._normalizes):
                try:
                    layouts.append(self._predict(block))
                except LayoutError as error:
                    refusals.setdefault(str(error), as_yaml(block))
        layouts.sort(key=lambda each: each["seconds"])
        return LayoutRanking(
            ranks=self._ranks,
            valid=len(layouts),
            layouts=layouts,
            refusals=[{"what": what, "why": why} for why, what in refusals.items()],
        )

    @functools.cached_property
    def _finest(self) -> list[nn.Module]:
        try:
            blocks = list_blocks(self._model) or [self._model]
            self._findings(blocks)
        except LayoutError:
            return [self._model]
        return blocks

    @functools.cached_property
    def _normalizes(self) -> bool:
        """A BatchNorm that is frozen now may thaw later, so any counts."""
        has_one = any(isinstance(module, BatchNorm) for module in self._model.modules())
        return has_one or any(finding.normalizes for finding in self._findings(self._finest))

    def _findings(self, blocks: list[nn.Module]) -> list[Finding]:
        def look() -> list[Finding]:
            if blocks != [self._model]:
                check_chain(self._model, blocks, self._pair)
            return survey(blocks, self._pair, self._task.precision, timed=False, is_tiled=True)

        return self._once(("findings", blocks == [self._model]), look)

    def _check(self, layout: Layout, blocks: list[nn.Module]) -> list[Flow | None]:
        """It depends on whether there are micro-batches, and not on how many."""
        like = dataclasses.replace(
            layout, microbatches=min(layout.microbatches, 2), shard_optimizer=False
        )

        def check() -> list[Flow | None]:
            findings = self._findings(blocks)
            return planning.check_blocks(self._model, blocks, self._pair, findings, layout)

        flows = self._once(("check", like, len(blocks)), check)
        if layout.splits_the_loss and (output := flows[-1]):
            self._once("loss", lambda: require_a_mean(self._task, self._epoch, output))
        return flows

    def _plans(
        self, layout: Layout, blocks: list[nn.Module], flows: list[Flow | None]
    ) -> list[planning.PiecePlan]:
        def plan() -> list[planning.PiecePlan]:
            findings = self._findings(blocks)
            return planning.plan_pieces(blocks, findings, flows, layout, self._task.precision)

        return self._once(("plans", layout.stages, layout.cuts, len(blocks)), plan)

    def _predict(self, block: Block) -> RankedLayout:
        layout = Layout.of(block, self._ranks)
        blocks = planning.blocks_for(self._model, layout)
        flows = self._check(layout, blocks)
        if layout.pieces > 1:
            block = block | {"cuts": list(self._cuts(layout, flows))}
            layout = Layout.of(block, self._ranks)
        plans = self._plans(layout, blocks, flows)
        if len(blocks) < len(self._finest):  # It runs whole, but is priced block by block.
            plans = [dataclasses.replace(plans[0], blocks=range(len(self._finest)))]
        costs = [self._costs(layout, plan.is_tiled) for plan in plans]
        seconds, memory, computing, talking = predict(layout, plans, costs, self._setting)
        return RankedLayout(
            parallel=block,
            seconds=seconds,
            measured=None,
            memory=round(memory),
            computing=computing / seconds,
            talking=talking / seconds,
        )

    def _cuts(self, layout: Layout, flows: list[Flow | None]) -> tuple[int, ...]:
        costs = self._costs(layout, is_tiled=False)
        samples = samples_of(layout, self._setting.batch, is_tiled=False)

        def balance() -> tuple[int, ...]:
            figures = (costs.figures(at, samples) for at in range(len(costs.traits)))
            return planning.balance([f.forward + f.backward for f in figures], flows, layout)

        return self._once(("cuts", id(costs), samples, layout.pieces), balance)

    def _costs(self, layout: Layout, is_tiled: bool) -> Costs:
        tiles = layout.stages[0].ranks
        shares_statistics = self._normalizes and layout.data * tiles > 1
        variant = Variant(layout.tensor, layout.grid(tiles if is_tiled else 1), shares_statistics)
        return self._once(variant, lambda: self._profile(variant))

    def _profile(self, variant: Variant) -> Costs:
        """On few samples and on more, as far as the memory allows."""
        bench, batch = Bench(self._finest, variant, self._task), self._setting.batch
        most = max(min(batch, 4), batch // self._ranks, 2)
        flows = (finding.output for finding in self._findings(self._finest))
        need = 3 * max(flow.size for flow in flows if flow) / math.prod(variant.grid)
        costs = Costs([], {})
        for wanted in (min(max(2, most // 4), 8), most):
            samples = int(min(wanted, self._room / 2 / need))
            if samples < 2 or samples in costs.by_samples:
                continue
            try:
                traits, figures = bench.run(self._epoch.load(self._indices[:samples])[0])
            except Exception as error:
                if is_out_of_memory(error):
                    break
                if variant.lanes * math.prod(variant.grid) == 1:
                    raise
                raise LayoutError(f"the model fails when it is split so: {error}") from error
            costs = Costs(traits, costs.by_samples | {samples: figures})
            need = max(f.input + f.kept + f.working for f in figures) / samples
        if not costs.by_samples:
            raise LayoutError("one block on two samples does not fit in a rank's memory")
        return costs
