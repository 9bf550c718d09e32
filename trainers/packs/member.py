"""A trial in a pack. It is an ordinary running trial, whose steps someone else trains."""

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
from rungway.trainers.packs.graphs import Lane
from rungway.trainers.packs.kinds import Fit, fit_of
from rungway.trainers.packs.parking import Parked, Parking
from rungway.trainers.packs.stack import Stack
from rungway.trainers.recipes.supervised.solo import Solo
from rungway.trainers.recipes.supervised.training import RecipeTrainer
from rungway.trainers.worker.member_job import MemberJob


class Member(RunningTrial):
    def __init__(
        self, context: Context, seat: MemberJob, parking: Parking, trainer: RecipeTrainer
    ) -> None:
        super().__init__(dataclasses.replace(context, channel=seat, workspace=None), seat.job)
        self._state.frozen = None  # Its states are written later, from copies.
        self.seat = seat
        self.stack: Stack | None = None
        """While it has one, its own model and optimizer are out of date."""
        self.lane = Lane(torch.device(self.device))
        self._parking = parking
        self._trainer = trainer
        self._saved_step = seat.job["start_step"]
        self._steps = self.steps()

    def prepare(self) -> None:
        """Build the model, restore it, and open the first step."""
        with contextlib.ExitStack() as cleanup:
            self.begin(cleanup)
            params = dict(self.params)
            self.materials = self._trainer.materials(self)
            self.fit: Fit = fit_of(self.materials)
            if self.fit.refusal:  # Trying it may have changed it.
                self.params = params
                self.materials = self._trainer.materials(self)
            self.solo = Solo(self.materials.model, self.materials.task)
            self.rate: float = self.solo.optimizer.param_groups[0]["lr"]
            self.track(model=self.solo.model, optimizer=self.solo.optimizer)
            next(self._steps)
            self._random = randomness.capture()
            self.wait_for_data(self._trainer.take_wait(self.materials))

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

    def leave_stack(self) -> None:
        if self.stack:
            self.stack.write_back(self.solo)
        self.stack = None

    def hand_back(self, *, is_whole: bool) -> None:
        """Give the job up before its next step. Weights that are not whole are not saved."""
        last = None
        if is_whole and self._step - 1 > self._saved_step and self.seat.order != "drop":
            last = self._with_checkpoint(Report(step=self._step - 1, metrics={}))
        self._is_over = True
        self.seat.end(last, Ending(outcome="interrupted", data_seconds=self._data_seconds or 0))

    def _with_checkpoint(self, report: Report) -> Report:
        if self.stack:
            self.stack.write_back(self.solo)
        return super()._with_checkpoint(report)

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> SavedState:
        return self._parking.get(name) or super()._open(name, cleanup)

    def _save(self, step: int, states: dict[str, Any], extras: dict[str, Any]) -> Checkpoint:
        job, checkpoints = self._job, self._context.checkpoints
        parked = Parked(states, self._random, self._state.built)
        extras = extras | {"random": self._random}

        def write() -> Checkpoint:
            return checkpoints.save_state(job, step, parked.states, extras)

        self.seat.write_later(self._parking.for_writer(parked, write))
        self._saved_step, name = step, checkpoint_name(job, step)
        if step < self.max_steps:
            self._parking.put(name, parked)
        return Checkpoint(name=name, size=0)  # The seat learns its size.
