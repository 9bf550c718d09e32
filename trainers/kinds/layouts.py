"""The layout of a trial's model: the spec's own, or the planner's choice."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.common.profiles import Profiles, hardware
from rungway.trainers.parallel.collectives.profile import Locality, Profile, stored_profiles
from rungway.trainers.parallel.distributed import run_on_rank_zero, use_profiles
from rungway.trainers.parallel.hybrid import plan_for
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext, valid_layouts
from rungway.trainers.parallel.task import Epoch, Task
from rungway.wire import LayoutRanking


class PlannedTrial(Protocol):
    profiles: Profiles
    experiment: str
    gpus: float
    max_steps: int
    worker_failures: int

    def outside_steps(self) -> AbstractContextManager[None]: ...


class TrialLayouts:
    """A trainer's `LayoutChooser`. It also shows the choice in one process, without a gang."""

    def __init__(
        self, trial: PlannedTrial, ranks: int, parallel: Mapping[str, Any] | str | None
    ) -> None:
        self._trial, self._ranks = trial, ranks
        self._block = parallel if isinstance(parallel, Mapping) else None
        self._planner: Planner | None = None

    def choose(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool
    ) -> Mapping[str, Any] | None:
        use_profiles(collectives := run_on_rank_zero(self._collectives))
        if self._block is not None:
            return self._block
        try:
            with self._trial.outside_steps():
                self._planner = self._planner_for(model, task, epoch, scores, collectives)
                return self._planner.choose(self._trial.worker_failures)
        except LayoutError as error:
            if self._ranks > 1:
                raise
            if self._planner:
                print(f"parallel: the batch stays whole, as {error}")
            self._planner = None
            return None

    def after_running_out(self) -> Exception | None:
        return self._planner.after_running_out() if self._planner else None

    def rank(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool = True
    ) -> LayoutRanking:
        """Rank the layouts that `parallel: auto` would choose from."""
        with task.backend_flags():
            return self._planner_for(model, task, epoch, scores, self._collectives()).preview()

    def describe(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool = True
    ) -> Iterator[str]:
        """Describe what each stage would train, and raise the errors that training would."""
        if (block := self._block) is None:
            block = valid_layouts(self.rank(model, task, epoch, scores))[0]["parallel"]
            yield f"parallel: auto expects the most of {as_yaml(block)}; `rungway plan` says why."
        layout = Layout.of(block, self._ranks)
        for piece, plan in enumerate(plan_for(model, layout, task, epoch)):
            stage, blocks = layout.stage_of(piece), f"blocks {plan.blocks[0]} to {plan.blocks[-1]}"
            if (names := plan.block_names) and not "".join(names).replace(".", "").isdigit():
                blocks += f" ({names[0]} to {names[-1]})"
            split = "tiles of the image" if plan.is_tiled else "shares of the batch"
            how = f", in {stage.ranks} {split}" if stage.ranks > 1 else ""
            yield f"Stage {piece % len(layout.stages)}: {blocks}{how}"

    def _collectives(self) -> Mapping[Locality, Profile]:
        return stored_profiles(self._trial.profiles, hardware())

    def _planner_for(
        self,
        model: nn.Module,
        task: Task,
        epoch: Epoch,
        scores: bool,
        collectives: Mapping[Locality, Profile],
    ) -> Planner:
        trial = self._trial
        updates = trial.max_steps * len(epoch.batches) if epoch.whole is None else None
        facts = PlannerContext(trial.profiles, collectives, trial.experiment, trial.gpus, updates)
        # Compiling each layout that is timed would cost more than the timing can save.
        task = dataclasses.replace(task, compile=False)
        return Planner(model, task, epoch, self._ranks, facts, scores)
