"""Shows how a function's model would be split, from its first batch and without a gang."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from rungway.trainers.kinds.function import RunningTrial, Unwind
from rungway.trainers.kinds.layouts import TrialLayouts
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.trainer import LayoutChooser
from rungway.wire import LayoutRanking


class Describer(TrialLayouts):
    """Adds the description of the spec's layout to `lines`, and then has the model train whole."""

    def __init__(self, trial: RunningTrial, lines: list[str]) -> None:
        super().__init__(trial, trial.spec.resources.ranks, trial.spec.parallel)
        self._lines = lines

    def choose(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool
    ) -> Mapping[str, Any] | None:
        self._lines += self.describe(model, task, epoch, scores)
        return None


class RankingTrial(RunningTrial):
    """A trial that ranks the layouts at its trainer's first batch, and ends there."""

    ranking: LayoutRanking | None = None

    def layouts(self) -> LayoutChooser:
        return self

    def choose(self, model: nn.Module, task: Task, epoch: Epoch, scores: bool) -> NoReturn:
        layouts = TrialLayouts(self, self.spec.resources.ranks, self.spec.parallel)
        self.ranking = layouts.rank(model, task, epoch, scores)
        raise Unwind

    def after_running_out(self) -> None:
        return None
