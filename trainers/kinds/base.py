"""What the kinds of trial share."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rungway.common.protocol import Action, Ending, Job, Report
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.data.cache import DataCache
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trainers.worker.workspace import Workspace


class Channel(Protocol):
    """Where a running job sends its news: the service, or `rungway check`."""

    order: Action | None

    def report(self, report: Report) -> None:
        """Queue a finished step. Training does not wait for it to be stored."""

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        """Store the job's last step and its ending together, and get the next job, if any."""


@dataclass(frozen=True)
class Context:
    spec: dict[str, Any]
    checkpoints: Checkpoints
    channel: Channel
    scratch: Path
    data: DataCache
    checkpoint_seconds: float = math.inf
    crew: RankGroup = field(default_factory=RankGroup)
    profiles: Profiles = field(default_factory=Profiles)
    aside: Callable[[], AbstractContextManager[None]] = nullcontext
    """Around Rungway's own measuring, which is billed but is not what the model took to train."""
    workspace: Workspace | None = None

    def files(self) -> TrialFiles:
        """For a job that is about to begin."""
        return TrialFiles(self.scratch, self.workspace, self.spec.get("outputs", ()))

    @property
    def is_population(self) -> bool:
        return "population" in self.spec["scheduler"]


class Runner(Protocol):
    is_spent: bool
    """Whether this process is unfit for another job."""

    def run(self, job: Job) -> Job | None:
        """Train, going on in place while the same trial is promoted. Returns the next job."""
