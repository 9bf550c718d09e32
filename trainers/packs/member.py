"""A pack member: an ordinary running trial, whose steps the pack trains."""

import contextlib
import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from rungway.common.protocol import Checkpoint, Ending, Outcome, Report
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.store import checkpoint_name
from rungway.trainers.common import randomness
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import RunningTrial, Unwind
from rungway.trainers.packs.checkpoint_cache import CachedCheckpoint, CheckpointCache
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.sizing import RoundTimes


class PackMember(RunningTrial):
    bytes: float
    """The memory that it takes, once it is prepared."""

    def __init__(
        self,
        context: Context,
        member_job: MemberJob,
        cache: CheckpointCache,
        times: RoundTimes | None,
    ) -> None:
        """`times` is given under a time limit."""
        super().__init__(
            dataclasses.replace(context, channel=member_job, workspace=None), member_job.job
        )
        self._state.frozen = None  # Its states are written later, from copies.
        self.member_job = member_job
        self._checkpoint_cache = cache
        self._times = times
        self._saved_step = member_job.job["start_step"]
        self._steps = self.steps()

    def prepare(self) -> None:
        """Build what it trains, restore that, and open the first step."""
        with contextlib.ExitStack() as cleanup:
            self.begin(cleanup)
            self._build()
            next(self._steps)
            self._random = randomness.capture()

    @abstractmethod
    def _build(self) -> None:
        """Build what it trains, and track that."""

    @property
    def step(self) -> int:
        return self._step

    @property
    def is_over(self) -> bool:
        return self._is_over

    def finish_step(self, metrics: Mapping[str, float]) -> None:
        with contextlib.suppress(Unwind):
            self.report(metrics)
            if next(self._steps, None) is None:
                self.complete()

    def close(self) -> None:
        """Drop the loop, whose frame would keep the model in memory until a garbage collection."""
        self._steps = iter(())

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

    def _ending(self, outcome: Outcome) -> Ending:
        ending = super()._ending(outcome)
        if self._times:  # The pack narrows as the time runs out, so the search plans for one trial.
            ending["step_seconds"] = min(ending["step_seconds"], self._times.alone)
        return ending

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> SavedState:
        return self._checkpoint_cache.get(name) or super()._open(name, cleanup)

    def _save(self, step: int, states: dict[str, Any], extras: dict[str, Any]) -> Checkpoint:
        job, checkpoints = self._job, self._context.checkpoints
        cached = CachedCheckpoint(states, self._random, self._state.built)
        extras = extras | {"random": self._random}

        def write() -> Checkpoint:
            return checkpoints.in_foreground().save_state(job, step, cached.states, extras)

        self.member_job.write_later(self._checkpoint_cache.for_writer(cached, write))
        self._saved_step, name = step, checkpoint_name(job, step)
        if step < self.max_steps:
            self._checkpoint_cache.put(name, cached)
        return Checkpoint(name=name, size=0)  # The member job gets the size later.
