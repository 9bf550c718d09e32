"""A pack member: an ordinary running trial, whose steps the pack trains."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rungway.common.protocol import Checkpoint, Ending, Report
from rungway.trainers.checkpoints.store import SavedState, checkpoint_name
from rungway.trainers.common import randomness
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import RunningTrial, Unwind
from rungway.trainers.packs.checkpoint_cache import CachedCheckpoint, CheckpointCache
from rungway.trainers.packs.fusability import Fusability, fusability_of
from rungway.trainers.packs.graphs import CudaStream
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.stack import Stack
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.recipes.supervised.training import SupervisedTrainer


class PackMember(RunningTrial):
    def __init__(
        self,
        context: Context,
        member_job: MemberJob,
        cache: CheckpointCache,
        trainer: SupervisedTrainer,
    ) -> None:
        super().__init__(
            dataclasses.replace(context, channel=member_job, workspace=None), member_job.job
        )
        self._state.frozen = None  # Its states are written later, from copies.
        self.member_job = member_job
        self.stack: Stack | None = None
        """The stack that trains it.

        While it is in one, its own model and optimizer are out of date.
        """
        self.stream = CudaStream(torch.device(self.device))
        self._checkpoint_cache = cache
        self._recipe = trainer
        self._saved_step = member_job.job["start_step"]
        self._steps = self.steps()

    def prepare(self) -> None:
        """Build the model, restore it, and open the first step."""
        with contextlib.ExitStack() as cleanup:
            self.begin(cleanup)
            params = dict(self.params)
            self.setup = self._recipe.setup(self)
            for batches in (self.setup.training, self.setup.validation):
                batches.source.on(self.setup.task.device)  # Before any other stream reads it.
            self.fusability: Fusability = fusability_of(self.setup)
            if self.fusability.refusal:  # Trying it may have changed it.
                self.params = params
                self.setup = self._recipe.setup(self)
            self.learner = SingleProcessLearner(self.setup.model, self.setup.task)
            self.rate: float = self.learner.optimizer.param_groups[0]["lr"]
            self.track(model=self.learner.model, optimizer=self.learner.optimizer)
            next(self._steps)
            self._random = randomness.capture()
            self.wait_for_data(self._recipe.take_wait(self.setup))

    @property
    def step(self) -> int:
        return self._step

    @property
    def is_over(self) -> bool:
        return self._is_over

    @contextlib.contextmanager
    def own_generators(self) -> Iterator[None]:
        randomness.restore(self._random)
        yield
        self._random = randomness.capture()

    def finish_step(self, metrics: Mapping[str, float]) -> None:
        with contextlib.suppress(Unwind):
            self.report(metrics)
            if next(self._steps, None) is None:
                self.complete()

    def close(self) -> None:
        """Drop the loop, whose frame would keep the model in memory until a garbage collection."""
        self._steps = iter(())

    def leave_stack(self) -> None:
        if self.stack:
            self.stack.write_back(self.learner)
        self.stack = None

    def hand_back(self, *, is_whole: bool) -> None:
        """Give the job back before its next step.

        It is saved only if `is_whole`, which says that its weights are from the end of a step.
        """
        last = None
        if is_whole and self._step - 1 > self._saved_step and self.member_job.order != "drop":
            last = self._with_checkpoint(Report(step=self._step - 1, metrics={}))
        self._is_over = True
        self.member_job.end(
            last, Ending(outcome="interrupted", data_seconds=self._data_seconds or 0)
        )

    def _with_checkpoint(self, report: Report) -> Report:
        if self.stack:
            self.stack.write_back(self.learner)
        return super()._with_checkpoint(report)

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> SavedState:
        return self._checkpoint_cache.get(name) or super()._open(name, cleanup)

    def _save(self, step: int, states: dict[str, Any], extras: dict[str, Any]) -> Checkpoint:
        job, checkpoints = self._job, self._context.checkpoints
        cached = CachedCheckpoint(states, self._random, self._state.built)
        extras = extras | {"random": self._random}

        def write() -> Checkpoint:
            return checkpoints.save_state(job, step, cached.states, extras)

        self.member_job.write_later(self._checkpoint_cache.for_writer(cached, write))
        self._saved_step, name = step, checkpoint_name(job, step)
        if step < self.max_steps:
            self._checkpoint_cache.put(name, cached)
        return Checkpoint(name=name, size=0)  # The member job gets the size later.
