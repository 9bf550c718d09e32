"""The context and the interfaces that all kinds of trial share."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rungway.common.protocol import Action, Ending, Job, Report
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trainers.process.workspace import Workspace


class Channel(Protocol):
    """Where a running job sends its reports: the service, or `rungway check`."""

    order: Action | None

    def report(self, report: Report) -> None:
        """Queue a finished step. Training does not wait for it to be stored."""

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        """Store the job's last step and its ending together, and get the next job, if any."""


@dataclass(frozen=True)
class Context:
    """What a worker gives each job: the spec, the storage, the channel and the other ranks."""

    spec: WorkerSpec
    checkpoints: Checkpoints
    channel: Channel
    scratch: Path
    data: DataCache
    checkpoint_seconds: float = math.inf
    rank_group: RankGroup = field(default_factory=RankGroup)
    profiles: Profiles = field(default_factory=Profiles)
    outside_steps: Callable[[], AbstractContextManager[None]] = nullcontext
    """Wraps Rungway's own measurements, which are billed but left out of the steps' usage."""
    workspace: Workspace | None = None

    def files(self) -> TrialFiles:
        """Return the files of a job that is about to begin."""
        return TrialFiles(self.scratch, self.workspace, self.spec.outputs)


class Runner(Protocol):
    """Runs the jobs of one kind of trial."""

    must_exit: bool
    """Whether this process must be replaced before another job."""

    def run(self, job: Job) -> Job | None:
        """Run a job, and continue in place while the same trial is promoted.

        Returns the next job.
        """
