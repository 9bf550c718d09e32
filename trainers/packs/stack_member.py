"""A pack member of the supervised recipe, which trains in a stack or alone."""

import contextlib
from collections.abc import Iterator

import torch

from rungway.common.protocol import Report
from rungway.trainers.common import randomness
from rungway.trainers.kinds.base import Context
from rungway.trainers.packs.checkpoint_cache import CheckpointCache
from rungway.trainers.packs.fusability import Fusability, fusability_of
from rungway.trainers.packs.graphs import CudaStream
from rungway.trainers.packs.member import PackMember
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.sizing import RoundTimes
from rungway.trainers.packs.stack import Stack
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.recipes.supervised.training import SupervisedTrainer


class StackMember(PackMember):
    def __init__(
        self,
        context: Context,
        member_job: MemberJob,
        cache: CheckpointCache,
        times: RoundTimes | None,
        trainer: SupervisedTrainer,
    ) -> None:
        super().__init__(context, member_job, cache, times)
        self.stack: Stack | None = None
        """The stack that trains it.

        While it is in one, its own model and optimizer are out of date.
        """
        self.stream = CudaStream(torch.device(self.device))
        self._recipe = trainer

    def _build(self) -> None:
        params = dict(self.params)
        self.setup = self._recipe.setup(self)
        for batches in (self.setup.training, self.setup.validation):
            batches.source.on(self.setup.task.device)  # Before any other stream reads it.
        self.fusability: Fusability = fusability_of(self.setup)
        if self.fusability.refusal:  # Trying it may have changed it.
            self.params = params
            self.setup = self._recipe.setup(self)
        self.bytes = self.fusability.bytes
        self.learner = SingleProcessLearner(self.setup.model, self.setup.task)
        self.rate: float = self.learner.optimizer.param_groups[0]["lr"]
        self.track(model=self.learner.model, optimizer=self.learner.optimizer)
        self.setup.training.preprocessing.track(self)
        self.wait_for_data(self._recipe.take_wait(self.setup))

    @contextlib.contextmanager
    def own_generators(self) -> Iterator[None]:
        randomness.restore(self._random)
        yield
        self._random = randomness.capture()

    def leave_stack(self) -> None:
        if self.stack:
            self.stack.write_back(self.learner)
        self.stack = None

    def _with_checkpoint(self, report: Report) -> Report:
        if self.stack:
            self.stack.write_back(self.learner)
        return super()._with_checkpoint(report)
