"""What one job of a check reported, and what its loop's variables were."""

import hashlib
import math
import pickle
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from rungway.common.protocol import Action, Checkpoint, Ending, Job, Report
from rungway.trainers.checkpoints.tracking import handle_for
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import RunningTrial
from rungway.wire import Metrics

if TYPE_CHECKING:
    from rungway.trainers.parallel.trainer import LayoutChooser


@dataclass(frozen=True)
class RunLength:
    """How far a job of the check trains."""

    pause_step: int | None = None
    last_step: int | None = None
    """Where the loop ends, if that is short of max_steps."""
    seconds: float = math.inf
    """With more than this to go, the loop ends as soon as it has `least_steps`."""
    least_steps: int = 0
    watched_step: int = 0
    """The loop's variables are noted as this step begins."""
    shows_layout: bool = False
    """Whether a function's first batch is used to try the spec's layout on its model."""


@dataclass
class Recording:
    """Stands in for the service during one job."""

    order: Action | None = None
    metrics: dict[int, Metrics] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    cut_at: int | None = None
    """Where the check had a function's loop end."""
    layout: list[str] = field(default_factory=list)
    """What each stage would train."""
    has_matches: bool = False
    ranks_untrained: bool = False
    ending: Ending = field(default_factory=lambda: Ending(outcome="interrupted"))
    variables: dict[str, bytes] = field(default_factory=dict)
    stateful: set[str] = field(default_factory=set)

    def report(self, report: Report) -> None:
        self.metrics[report["step"]] = self.metrics.get(report["step"], {}) | report["metrics"]
        self.has_matches |= "matches" in report
        self.warnings += report.get("warnings", ())
        self.checkpoint = report.get("checkpoint", self.checkpoint)

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        if last:
            self.report(last)
        self.ending = ending
        self.warnings += filter(None, [ending.get("warning"), *ending.get("warnings", ())])
        return None

    @property
    def step(self) -> int:
        return max(self.metrics, default=0)

    @property
    def has_ended(self) -> bool:
        return self.ending["outcome"] in ("completed", "diverged")

    def first_with(self, name: str) -> int | None:
        return next((step for step, metrics in self.metrics.items() if name in metrics), None)


class CommandRecording(Recording):
    """Promotes a program that cannot pause, step by step, for as long as there is time."""

    def follow(self, job: Job, length: RunLength) -> None:
        self._job, self._length, self._began = job, length, time.monotonic()

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        super().end(last, ending)
        length = self._length
        has_time = time.monotonic() - self._began < length.seconds or self.step < length.least_steps
        is_wanted = has_time and self.step < (length.last_step or math.inf)
        is_waiting = ending["outcome"] == "reached"
        return self._job | {"stop_step": self.step + 1} if is_waiting and is_wanted else None


class WatchedTrial(RunningTrial):
    """A trial that a check pauses or ends early, and whose loop variables it records."""

    def __init__(self, context: Context, job: Job, recording: Recording, length: RunLength) -> None:
        super().__init__(context, job)
        self.hooks.last_step = recording.cut_at = length.last_step
        self._recording, self._length = recording, length

    def steps(self) -> Iterator[int]:
        caller, length, began = sys._getframe(1), self._length, time.monotonic()
        for done, step in enumerate(super().steps()):
            if step == length.watched_step:
                self._note_variables(caller)
            if step == length.pause_step:
                self._recording.order = "pause"
            spent = time.monotonic() - began
            is_long = done and spent / done * (self.max_steps - step) > length.seconds
            if is_long and spent > length.seconds / 4 and step >= length.least_steps:
                self._end_soon(step, is_overdue=spent > length.seconds)
            yield step

    def layouts(self) -> "LayoutChooser":
        from rungway.trainers.check.layouts import Describer
        from rungway.trainers.parallel.trainer import FixedLayout

        is_split = self.spec.resources.ranks > 1 or isinstance(self.spec.parallel, Mapping)
        if self._length.shows_layout and is_split and not self.spec.trial.recipe:
            return Describer(self, self._recording.layout)
        return FixedLayout(None)

    def _end_soon(self, step: int, is_overdue: bool) -> None:
        """At the next step that is likely to validate."""
        period = self._recording.first_with(self.spec.metric)
        if self.hooks.last_step is None and (period or is_overdue):
            last = math.ceil(step / (period or 1)) * (period or 1)
            self.hooks.last_step = self._recording.cut_at = min(last, self.max_steps)

    def _note_variables(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            handle = handle_for(value)
            if handle and not isinstance(value, dict):
                self._recording.stateful.add(name)
            if handle or isinstance(value, int | float | list | dict) or hasattr(value, "shape"):
                self._recording.variables[name] = digest(handle.get() if handle else value)


def digest(value: Any) -> bytes:
    """Return a digest of the numbers and strings in a value that is the same in every process."""
    if isinstance(value, dict):
        content = b"".join(digest(key) + digest(item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        content = b"".join(map(digest, value))
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        widest = torch.cdouble if value.is_complex() else torch.double
        content = value.detach().cpu().to_dense().to(widest).numpy().tobytes()
    elif hasattr(value, "tobytes") and not getattr(
        getattr(value, "dtype", None), "hasobject", False
    ):
        content = value.tobytes()
    elif (base := sys.modules.get("sklearn.base")) and isinstance(value, base.BaseEstimator):
        content = digest(vars(value))
    else:
        content = pickle.dumps(value) if isinstance(value, int | float | str | None) else b""
    return hashlib.blake2b(content, digest_size=16).digest()
